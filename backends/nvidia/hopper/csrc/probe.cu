// It never runs. The driver is asked how many of its clusters would fit.
extern "C" __global__ __cluster_dims__(CLUSTER) void probe() {}
