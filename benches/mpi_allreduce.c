/* Times MPI_Allreduce of float32 sums in place, and checks the result. Usage: mpirun -n N mpi_allreduce BYTES...
 *
 * Prints one JSON object for each size, with the fields of `farwrite bench allreduce --json` that benches/allreduce.py
 * reads. */
#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>

static int by_value(const void *one, const void *other) {
    return (*(const double *)one > *(const double *)other) - (*(const double *)one < *(const double *)other);
}

static void allreduce(float *values, int count) {
    MPI_Allreduce(MPI_IN_PLACE, values, count, MPI_FLOAT, MPI_SUM, MPI_COMM_WORLD);
}

int main(int argc, char **argv) {
    int rank, size, all_verified = 1;
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &size);
    for (int argument = 1; argument < argc; argument++) {
        long bytes = atol(argv[argument]), calls = (256L << 20) / (bytes + 8192) + 9;
        int count = bytes / sizeof(float), verified = 1;
        float *values = calloc(count + 1, sizeof(float));
        double *seconds = calloc(calls, sizeof(double));
        if (!values || !seconds) MPI_Abort(MPI_COMM_WORLD, 2);

        for (int at = 0; at < count; at++) values[at] = at % 251 + rank;
        allreduce(values, count);
        for (int at = 0; at < count; at++) {
            verified &= values[at] == at % 251 * size + size * (size - 1) / 2;
            values[at] = 0;
        }
        MPI_Allreduce(MPI_IN_PLACE, &verified, 1, MPI_INT, MPI_LAND, MPI_COMM_WORLD);
        all_verified &= verified;

        for (long call = 0; call < calls / 10 + 1; call++) allreduce(values, count);
        double before = MPI_Wtime();
        for (long call = 0; call < calls; call++) {
            allreduce(values, count);
            double now = MPI_Wtime();
            seconds[call] = now - before;
            before = now;
        }
        qsort(seconds, calls, sizeof(double), by_value);
        if (rank == 0) {
            printf("{\"bytes\": %ld, \"p50_ns\": %.0f, \"verified\": %s}\n", bytes, seconds[calls / 2] * 1e9,
                   verified ? "true" : "false");
        }
        free(values);
        free(seconds);
    }
    MPI_Finalize();
    return !all_verified;
}
