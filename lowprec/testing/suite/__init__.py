"""lowprec's tests by vendor, which run from an installed package in any folder.

pytest -p lowprec.testing.plugin --pyargs lowprec.testing.suite -m amd --chip gfx942
"""
