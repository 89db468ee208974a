/* Times MPI_Allreduce of float32 sums in place, as `farwrite bench allreduce` does, and checks every element.
 * Usage: mpirun -n 2 mpi_allreduce BYTES SECONDS
 *
 * It prints one JSON object, with the fields of `farwrite bench --json` that benches/programs.py reads. */
#include <math.h>
#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>

/* Each call doubles the values, so they start tiny, and are checked and set again before they overflow. */
enum { LONGEST_RUN = 200, MOST_CALLS = 1 << 20 };

static double seconds[MOST_CALLS];

static int by_value(const void *one, const void *other) {
    return (*(const double *)one > *(const double *)other) - (*(const double *)one < *(const double *)other);
}

int main(int argc, char **argv) {
    int rank, size, verified = 1, goes_on = 1, calls = 0;
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &size);
    if (argc != 3 || size != 2) MPI_Abort(MPI_COMM_WORLD, 2);
    int count = atol(argv[1]) / sizeof(float), run = (1 << 29) / atol(argv[1]) + 2;
    float *values = malloc(count * sizeof(float));
    if (!values) MPI_Abort(MPI_COMM_WORLD, 2);
    if (run > LONGEST_RUN) run = LONGEST_RUN;

    double timed = 0, total = 0;
    for (int is_warm = 0; goes_on; is_warm = 1) {
        for (int at = 0; at < count; at++) values[at] = (at % 251 + 1 + rank) * 0x1p-100f;
        MPI_Barrier(MPI_COMM_WORLD);
        double before = MPI_Wtime();
        for (int call = 0; call < run; call++) {
            MPI_Allreduce(MPI_IN_PLACE, values, count, MPI_FLOAT, MPI_SUM, MPI_COMM_WORLD);
            double now = MPI_Wtime();
            if (is_warm) timed += seconds[calls++] = now - before;
            total += now - before;
            before = now;
        }
        float scale = ldexpf(1, run - 101);
        for (int at = 0; at < count; at++) verified &= values[at] == (2 * (at % 251) + 3) * scale;
        goes_on = calls == 0 || (total < atof(argv[2]) && calls + run <= MOST_CALLS);
        MPI_Bcast(&goes_on, 1, MPI_INT, 0, MPI_COMM_WORLD);
    }
    MPI_Allreduce(MPI_IN_PLACE, &verified, 1, MPI_INT, MPI_LAND, MPI_COMM_WORLD);
    qsort(seconds, calls, sizeof(double), by_value);
    if (rank == 0) {
        printf("{\"p50_ns\": %.0f, \"msgs_per_s\": %g, \"verified\": %s}\n", seconds[calls / 2] * 1e9, calls / timed,
               verified ? "true" : "false");
    }
    MPI_Finalize();
    return 0;
}
