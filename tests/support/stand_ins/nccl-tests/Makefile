# A tiny project that is built the way nccl-tests is, and prints what it prints. It tests no GPU.
build/all_reduce_perf: all_reduce.cu
	mkdir -p build
	$(CUDA_HOME)/bin/nvcc $(NVCC_GENCODE) $(if $(NCCL_HOME),-I$(NCCL_HOME)/include -L$(NCCL_HOME)/lib) $< -lnccl -o $@
