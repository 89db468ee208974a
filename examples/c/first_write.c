// Each rank writes into the next rank's memory, and sends it a message.
//
//   cargo build --release
//   cargo rustc --release --lib --features ffi --crate-type cdylib
//   cc -Iinclude examples/c/first_write.c -Ltarget/release -lfarwrite -Wl,-rpath,$PWD/target/release -o first_write
//   target/release/farwrite run -n 2 -- ./first_write

#include <stdio.h>
#include <stdlib.h>

#include "farwrite.h"

enum { LENGTH = 4, READY = 0, TAG = 7 };

static void check(fw_status status) {
    if (status != FW_OK) {
        fprintf(stderr, "farwrite: %s\n", fw_last_error());
        exit(1);
    }
}

int main(void) {
    const double timeout = FW_DEFAULT_TIMEOUT;
    fw_handle job, node, pool, inbox, next, previous, target, queue, sender, receiver;
    size_t rank, size;
    check(fw_job_from_env(NULL, 0, &job));
    check(fw_job_ranks(job, &rank, &size, NULL));
    check(fw_job_node(job, &node));
    check(fw_node_pool(node, &pool));
    check(fw_job_peer(job, (rank + 1) % size, timeout, &next));
    check(fw_job_peer(job, (rank + size - 1) % size, timeout, &previous));

    size_t shape[] = {LENGTH};
    fw_layout layout = {.shape = shape, .ndim = 1, .dtype = FW_FLOAT32};
    check(fw_pool_alloc(pool, "inbox", &layout, &inbox));

    float values[LENGTH] = {(float)rank, 1, 2, 3};
    fw_buffer source = {.data = values, .count = LENGTH, .dtype = FW_FLOAT32};
    check(fw_peer_segment(next, "inbox", timeout, &target));
    check(fw_peer_queue(next, timeout, &queue));
    fw_operation write = {.kind = FW_WRITE_NOTIFY, .counter = READY, .remote = target, .local = source};
    check(fw_queue_post(queue, &write, 1, timeout, NULL));

    void *memory;
    check(fw_segment_wait(inbox, READY, 1, previous, timeout, NULL));
    check(fw_segment_describe(inbox, NULL, &memory));
    const float *written = memory;

    float message[LENGTH];
    size_t length;
    fw_buffer destination = {.data = message, .count = LENGTH, .dtype = FW_FLOAT32};
    check(fw_peer_connect_tx(next, TAG, LENGTH, FW_FLOAT32, timeout, &sender));
    check(fw_peer_connect_rx(previous, TAG, LENGTH, FW_FLOAT32, &receiver));
    check(fw_sender_write_remote(sender, &source, timeout));
    check(fw_receiver_read_remote(receiver, &destination, timeout, &length));

    printf("rank %zu got a write from rank %g and a message from rank %g\n", rank, written[0], message[0]);
    float expected = (float)((rank + size - 1) % size);
    bool is_right = written[0] == expected && written[3] == 3 && length == LENGTH && message[0] == expected;

    check(fw_job_barrier(job, timeout));
    fw_handle handles[] = {receiver, sender, queue, target, previous, next, inbox, pool, node, job};
    for (size_t i = 0; i < sizeof handles / sizeof *handles; i++) {
        check(fw_free(handles[i]));
    }
    return is_right ? 0 : 1;
}
