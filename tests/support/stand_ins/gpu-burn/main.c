#include <stdio.h>
#include <unistd.h>

int main(int argc, char **argv) {
    if (access("compare.fatbin", R_OK)) {
        puts("Couldn't init a GPU test: named symbol not found");
        return 123;
    }
    printf("Burning for %s seconds.\n", argv[argc - 1]);
    puts("\r100.0%  proc'd: 14 (1111 Gflop/s)   errors: 0   temps: 40 C \n\nTested 1 GPUs:\n\tGPU 0: OK");
}
