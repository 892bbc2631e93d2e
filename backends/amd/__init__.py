"""What only AMD has: AITER, and padded weights."""
