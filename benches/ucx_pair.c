/* Times UCX between two pinned processes as `farwrite bench` times farwrite, and checks the bytes, which ucx_perftest
 * does not. Usage: ucx_pair write|read|channel pool|own BYTES SECONDS CPU CPU
 *
 * `pool` is memory that UCX allocates, and `own` is the program's. A channel is tag matching. BYTES is a multiple of 8.
 * It prints one JSON object, with the fields of `farwrite bench --json` that benches/programs.py reads. */
#define _GNU_SOURCE
#include <sched.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <time.h>
#include <ucp/api/ucp.h>
#include <unistd.h>

enum { WINDOW = 32, MOST_LAPS = 1 << 20 };

/* What one side shows the other, in memory that they share. */
struct side {
    _Alignas(128) atomic_long meetings;
    _Alignas(128) long count;
    int is_wrong;
    uint64_t memory;
    char address[4096], key[1024];
};

static struct side *mine, *theirs;
static int leads, is_mapped;
static size_t bytes, words;
/* The target lies after the source. A payload has a stamp in its first word and its last. */
static volatile uint64_t *source, *target;
static uint64_t stamp;
static ucp_worker_h worker;
static ucp_ep_h endpoint;
static ucp_rkey_h key;
static const ucp_request_param_t PLAIN;
static double laps[MOST_LAPS];

static void must(ucs_status_t status) {
    if (status == UCS_OK) return;
    fprintf(stderr, "ucx_pair: %s\n", ucs_status_string(status));
    exit(2);
}

static double now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec + time.tv_nsec * 1e-9;
}

static inline void finish(ucs_status_ptr_t request) {
    if (!request) return;
    if (UCS_PTR_IS_ERR(request)) must(UCS_PTR_STATUS(request));
    while (ucp_request_check_status(request) == UCS_INPROGRESS) ucp_worker_progress(worker);
    must(ucp_request_check_status(request));
    ucp_request_free(request);
}

static void meet(void) {
    long count = ++mine->meetings;
    while (theirs->meetings < count) ucp_worker_progress(worker);
}

static uint64_t pattern(size_t word) { return (word + 1) * 0x9e3779b97f4a7c15 | 0x0101010101010101; }
static void next_stamp(void) { source[0] = source[words - 1] = ++stamp; }
static int has_stamp(void) { return target[0] == stamp && target[words - 1] == stamp; }
static ucs_status_ptr_t put(void) { return ucp_put_nbx(endpoint, (void *)source, bytes, theirs->memory + bytes, key, &PLAIN); }
static ucs_status_ptr_t get(void) { return ucp_get_nbx(endpoint, (void *)target, bytes, theirs->memory, key, &PLAIN); }
static ucs_status_ptr_t send_tag(void) { return ucp_tag_send_nbx(endpoint, (void *)source, bytes, 1, &PLAIN); }
static ucs_status_ptr_t receive_tag(void) { return ucp_tag_recv_nbx(worker, (void *)target, bytes, 1, -1, &PLAIN); }

static void poll_stamp(void) {
    while (!has_stamp()) {
        if (!is_mapped) ucp_worker_progress(worker);
    }
}

/* The clock is read while a message is in flight. */
static void write_trips(long count) {
    for (long trip = 0; trip < count; trip++) {
        next_stamp();
        if (!leads) poll_stamp();
        finish(put());
        laps[trip % MOST_LAPS] = now();
        if (leads) poll_stamp();
    }
}

static void read_trips(long count) {
    for (long trip = 0; leads && trip < count; trip++) {
        finish(get());
        laps[trip % MOST_LAPS] = now();
    }
}

static void channel_trips(long count) {
    for (long trip = 0; trip < count; trip++) {
        next_stamp();
        if (!leads) finish(receive_tag());
        finish(send_tag());
        laps[trip % MOST_LAPS] = now();
        if (leads) finish(receive_tag());
        mine->is_wrong |= leads && !has_stamp();
    }
}

static inline void stream(long count, ucs_status_ptr_t (*post)(void)) {
    ucs_status_ptr_t pending[WINDOW] = {0};
    for (unsigned slot = 0; count > 0; count--) {
        ucs_status_ptr_t request = post();
        if (!request) continue;
        finish(pending[slot]);
        pending[slot] = request;
        slot = (slot + 1) % WINDOW;
    }
    for (int slot = 0; slot < WINDOW; slot++) finish(pending[slot]);
    finish(ucp_ep_flush_nbx(endpoint, &PLAIN));
}

static void write_stream(long count) { stream(leads ? count : 0, put); }
static void read_stream(long count) { stream(leads ? count : 0, get); }
static void channel_stream(long count) { leads ? stream(count, send_tag) : stream(count, receive_tag); }

/* Runs rounds of growing length until one takes `seconds`, or has `most`. It gives that one's count and time. */
static long pace(void (*round)(long), double seconds, long most, int receives, double *took) {
    for (long count = 2;; count = (leads ? mine : theirs)->count) {
        memset((void *)target, 0, bytes);
        next_stamp();
        meet();
        double start = now();
        round(count);
        meet();
        *took = now() - start;
        for (size_t word = 1; receives && word + 1 < words; word++) mine->is_wrong |= target[word] != pattern(word);
        mine->is_wrong |= receives && !has_stamp();
        double growth = *took * 8 < seconds ? 4 : 1.2 * seconds / *took;
        long next = count * growth < most ? count * growth + 1 : most;
        mine->count = count > 2 && (*took >= seconds || count == most) ? 0 : next + 2 * (count == 2);
        meet();
        if (!(leads ? mine : theirs)->count) return count;
    }
}

static void connect_sides(int allocates, uint64_t features) {
    ucp_context_h context;
    must(ucp_init(&(ucp_params_t){.field_mask = UCP_PARAM_FIELD_FEATURES, .features = features}, NULL, &context));
    must(ucp_worker_create(context, &(ucp_worker_params_t){0}, &worker));

    ucp_mem_h memory;
    ucp_mem_map_params_t map = {
        .field_mask = UCP_MEM_MAP_PARAM_FIELD_ADDRESS | UCP_MEM_MAP_PARAM_FIELD_LENGTH | UCP_MEM_MAP_PARAM_FIELD_FLAGS,
        .address = allocates ? NULL : malloc(2 * bytes),
        .length = 2 * bytes,
        .flags = allocates ? UCP_MEM_MAP_ALLOCATE : 0,
    };
    ucp_mem_attr_t mapped = {.field_mask = UCP_MEM_ATTR_FIELD_ADDRESS};
    must(ucp_mem_map(context, &map, &memory));
    must(ucp_mem_query(memory, &mapped));
    source = mapped.address;
    target = source + words;
    for (size_t word = 0; word < words; word++) source[word] = pattern(word);

    ucp_address_t *address;
    void *packed;
    size_t address_bytes, key_bytes;
    must(ucp_worker_get_address(worker, &address, &address_bytes));
    must(ucp_rkey_pack(context, memory, &packed, &key_bytes));
    if (address_bytes > sizeof mine->address || key_bytes > sizeof mine->key) must(UCS_ERR_BUFFER_TOO_SMALL);
    memcpy(mine->address, address, address_bytes);
    memcpy(mine->key, packed, key_bytes);
    mine->memory = (uint64_t)source;
    meet();

    ucp_ep_params_t far = {.field_mask = UCP_EP_PARAM_FIELD_REMOTE_ADDRESS, .address = (void *)theirs->address};
    must(ucp_ep_create(worker, &far, &endpoint));
    must(ucp_ep_rkey_unpack(endpoint, theirs->key, &key));
    finish(ucp_ep_flush_nbx(endpoint, &PLAIN));
    is_mapped = ucp_rkey_ptr(key, theirs->memory, &packed) == UCS_OK;
}

static int by_value(const void *one, const void *other) {
    return (*(const double *)one > *(const double *)other) - (*(const double *)one < *(const double *)other);
}

int main(int argc, char **argv) {
    if (argc != 7) must(UCS_ERR_INVALID_PARAM);
    int writes = !strcmp(argv[1], "write"), reads = !strcmp(argv[1], "read");
    double seconds = atof(argv[4]) / 2, took;
    bytes = atol(argv[3]);
    words = bytes / 8;

    struct side *sides = mmap(NULL, 2 * sizeof *sides, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    leads = fork() != 0;
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    mine = sides + leads;
    theirs = sides + !leads;
    cpu_set_t cpus;
    CPU_ZERO(&cpus);
    CPU_SET(atoi(argv[6 - leads]), &cpus);
    sched_setaffinity(0, sizeof cpus, &cpus);
    connect_sides(!strcmp(argv[2], "pool"), writes || reads ? UCP_FEATURE_RMA : UCP_FEATURE_TAG);

    void (*trips)(long) = writes ? write_trips : reads ? read_trips : channel_trips;
    long count = pace(trips, seconds, MOST_LAPS, leads || !reads, &took);
    for (long lap = 0; lap + 1 < count; lap++) laps[lap] = laps[lap + 1] - laps[lap];
    qsort(laps, count - 1, sizeof *laps, by_value);
    double latency = laps[(count - 1) / 2] / (reads ? 1 : 2);

    count = pace(writes ? write_stream : reads ? read_stream : channel_stream, seconds, 1L << 40, leads == reads, &took);
    if (!leads) _exit(0);
    wait(NULL);
    printf("{\"p50_ns\": %.1f, \"msgs_per_s\": %g, \"verified\": %s}\n", latency * 1e9, count / took,
           mine->is_wrong || theirs->is_wrong ? "false" : "true");
    fflush(stdout);
    _exit(0);
}
