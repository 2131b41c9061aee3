# A tiny project that is built the way gpu-burn is, and prints what gpu-burn prints. It tests no GPU.
COMPUTE ?= 75

gpu_burn: main.c compare.fatbin
	$(CC) -o $@ main.c

compare.fatbin: compare.cu
	$(CUDAPATH)/bin/nvcc $(if $(COMPUTE),-arch=compute_$(COMPUTE)) $(NVCCFLAGS) -Xfatbin -compress=false -fatbin $< -o $@
