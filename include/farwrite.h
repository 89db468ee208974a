/* The C interface of farwrite. Generated from src/ffi by ci/header: do not edit.
 *
 * Objects are named by handles, and every handle that a call gives must be passed to fw_free once. A function returns
 * FW_OK or a negative status, and fw_last_error() then tells the cause. A stale or wrong handle is an error, and so is
 * a null pointer unless the function says otherwise. An output may not overlap another argument. A `count`, length or
 * offset counts elements, and a `size` counts bytes unless it is a job's. */

#ifndef FARWRITE_H
#define FARWRITE_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

// As a `timeout`: the node's own. Any other time-out is in seconds, where 0 polls and `INFINITY` never ends.
#define FW_DEFAULT_TIMEOUT -1.0

// Peers may read and notify the segment, but not write it.
#define FW_READ_ONLY 1

// The owner's NIC does the segment's atomics, if it has any.
#define FW_NIC_ATOMICS 2

// Reported, never given: the memory was registered as read-only, so its owner may not be able to write it either.
#define FW_IMMUTABLE 4

// The memory is on a CUDA GPU, whose ordinal is in the flags too: `FW_CUDA | ordinal << FW_DEVICE_SHIFT`.
#define FW_CUDA 8

#define FW_DEVICE_SHIFT 16

// As the `counter` of a list: none is notified.
#define FW_NO_COUNTER -1

// Copies `local` to `remote`.
#define FW_WRITE 0

// Copies `local` to `remote`, and then adds one to its `counter`.
#define FW_WRITE_NOTIFY 1

// Adds one to `counter` of `remote`, after all earlier operations of the queue.
#define FW_NOTIFY 2

// Fills `local` from `remote`. Unless `local` is in a segment, posting waits for the data.
#define FW_READ 3

// As a worker's number: whichever is least busy.
#define FW_ANY_WORKER -1

// `FW_OK`, or a negative code such as `FW_TIMEOUT`, whose cause `fw_last_error` tells. Releases may add codes.
typedef int32_t fw_status;

// Names an object until it is given to `fw_free`. It is never 0, and any thread may use it.
typedef uint64_t fw_handle;

// An element type, from `FW_BYTES` to `FW_COMPLEX128`.
typedef uint32_t fw_dtype;

// Contiguous local memory: `count` elements of `dtype`, at `data` or, if `segment` is not 0, in it from `offset` on.
//
// Plain memory may be reused when the call returns. A segment is used where it is, with no copy over verbs.
typedef struct fw_buffer {
  void *data;
  fw_handle segment;
  size_t offset;
  size_t count;
  fw_dtype dtype;
  // Must be 0. `data` is the host's memory, and a GPU's is given by its segment.
  uint32_t place;
} fw_buffer;

// Returns anything but 0 to end the wait of the thread that calls it.
typedef int32_t (*fw_interrupt_check)(void *context);

// Fills the `count` elements of a message in place, and returns whether to send it.
typedef bool (*fw_fill)(void *context, void *data, size_t count);

// How the ranks' values are combined: from `FW_SUM` to `FW_BXOR`.
typedef uint32_t fw_reduce;

// Which entries a compressed channel sends: an `FW_THRESHOLD_` constant. NaN and infinity are always sent.
typedef uint32_t fw_threshold;

// UTF-8 text that ends with a NUL.
typedef const char *fw_string;

// A tensor of a sample or a batch: `size` bytes at `data`, row by row.
typedef struct fw_sample_tensor {
  const void *data;
  size_t size;
  const size_t *shape;
  size_t ndim;
  fw_dtype dtype;
} fw_sample_tensor;

// How bytes reach a peer's segment: `FW_ROUTE_NONE` for the host's memory, and else one of the others.
typedef uint32_t fw_route;

// Gets an event, on any thread, and must not call farwrite. The levels are 1 error, 2 warn, 3 info, 4 debug, 5 trace.
typedef void (*fw_log_handler)(void *context, uint32_t level, const char *message);

// Local memory to push from or to pull into.
typedef struct fw_tensor {
  // The element whose indices are all 0, unless `segment` is given.
  void *data;
  // A local segment whose memory is used from its start, or 0.
  fw_handle segment;
  // The `ndim` extents, outermost first.
  const size_t *shape;
  // The step in elements along each dimension, or NULL if the elements lie row by row.
  const ptrdiff_t *strides;
  // Where this block starts in each dimension of the peer's segment or the whole tensor, or NULL if it is all of
  // that.
  const size_t *start;
  size_t ndim;
  fw_dtype dtype;
  // As in `fw_buffer`.
  uint32_t place;
} fw_tensor;

// A peer's state, and what this node has done towards it over all its queues and channels.
typedef struct fw_peer_state {
  // That node's id.
  uint64_t id;
  // Writes, notifications, reads, atomics and messages that were accepted.
  uint64_t operations;
  // The payload of those operations.
  uint64_t bytes;
  // Times that a post had to wait for room or for credit.
  uint64_t stalls;
  // Operations that timed out or failed. Bad arguments are not counted.
  uint64_t errors;
  // Whether it is connected, as far as this node knows.
  bool alive;
} fw_peer_state;

// What a segment holds, and how it is published.
typedef struct fw_layout {
  // The `ndim` extents, outermost first. None at all is a scalar.
  const size_t *shape;
  size_t ndim;
  fw_dtype dtype;
  // The number of notification counters. There are never fewer than 16.
  uint32_t counters;
  // `FW_READ_ONLY`, `FW_NIC_ATOMICS` and `FW_CUDA`, or 0.
  uint32_t flags;
} fw_layout;

// Told, on any thread, that farwrite has let go of registered memory. It must not call farwrite.
typedef void (*fw_let_go)(void *context);

// One operation of a queue.
typedef struct fw_operation {
  // `FW_WRITE`, `FW_WRITE_NOTIFY`, `FW_NOTIFY` or `FW_READ`.
  uint32_t kind;
  uint32_t counter;
  fw_handle remote;
  // The first element of `remote` that is written or read.
  size_t offset;
  struct fw_buffer local;
} fw_operation;

// Stands for all that a queue had posted when it was given.
typedef uint64_t fw_ticket;

// Which version to fetch: `FW_NEWEST`, `FW_NEWER_THAN` or `FW_EXACTLY`.
typedef uint32_t fw_wanted;

// Untyped bytes. `FW_UINT8` memory fits a segment or channel of this type too.
#define FW_BYTES 0

// One byte, where anything but 0 is true.
#define FW_BOOL 1

#define FW_UINT8 2

#define FW_UINT16 3

#define FW_UINT32 4

#define FW_UINT64 5

#define FW_INT8 6

#define FW_INT16 7

#define FW_INT32 8

#define FW_INT64 9

#define FW_FLOAT16 10

#define FW_BFLOAT16 11

#define FW_FLOAT32 12

#define FW_FLOAT64 13

#define FW_FLOAT8_E4M3FN 14

#define FW_FLOAT8_E5M2 15

#define FW_FLOAT8_E4M3FNUZ 16

#define FW_FLOAT8_E5M2FNUZ 17

#define FW_FLOAT8_E8M0FNU 18

// Two 4-bit floats in a byte.
#define FW_FLOAT4_E2M1FN_X2 19

#define FW_COMPLEX32 20

#define FW_COMPLEX64 21

#define FW_COMPLEX128 22

// Success.
#define FW_OK 0

// A wait reached its deadline.
#define FW_TIMEOUT -1

// A peer died, left, fell silent or cannot be reached.
#define FW_PEER_LOST -2

// A channel, queue or node is closed, or a handle was freed or made before a fork.
#define FW_CLOSED -3

// The check given to `fw_set_interrupt_check` ended the call.
#define FW_INTERRUPTED -4

// The secrets differ.
#define FW_ACCESS_DENIED -5

// Bad input. No byte moved.
#define FW_INVALID_ARGUMENT -6

// A resource or a limit ran out.
#define FW_EXHAUSTED -7

// A transport or device cannot be used.
#define FW_UNAVAILABLE -8

// The other side disagrees or misbehaves.
#define FW_PROTOCOL -9

// A system call failed.
#define FW_SYSTEM -10

// A bug in farwrite.
#define FW_INTERNAL -11

// A file is damaged, or of another kind or version.
#define FW_CORRUPT -12

// A tensor service's handler failed.
#define FW_HANDLER -13

// The sum. Integers wrap round.
#define FW_SUM 0

// The sum divided by the number of ranks. Integers are rounded towards zero.
#define FW_AVG 1

// The least value, or NaN if any is NaN.
#define FW_MIN 2

// The greatest value, or NaN if any is NaN.
#define FW_MAX 3

// The product. Integers wrap round.
#define FW_PRODUCT 4

// The bits that every rank has set. This and the next two are for integers and `FW_BOOL`.
#define FW_BAND 5

// The bits that any rank has set.
#define FW_BOR 6

// The bits that an odd number of ranks have set.
#define FW_BXOR 7

// All of them.
#define FW_THRESHOLD_NONE 0

// Those whose magnitude is above the value.
#define FW_THRESHOLD_CONSTANT 1

// The fraction of them that the value gives, with the largest magnitudes.
#define FW_THRESHOLD_TOP_K 2

#define FW_ROUTE_NONE 0

#define FW_ROUTE_IPC 1

#define FW_ROUTE_GPUDIRECT 2

#define FW_ROUTE_STAGED 3

// The highest that every publisher has.
#define FW_NEWEST 0

// The same, once that is higher than the one given.
#define FW_NEWER_THAN 1

// The one given. If a publisher has gone past it and does not keep it, that is `FW_UNAVAILABLE`.
#define FW_EXACTLY 2

#ifdef __cplusplus
extern "C" {
#endif // __cplusplus

// Copies `from` to `to`, of which at least one is in a segment. They have one type and one count, and may overlap.
//
// This is how the host reads and writes a segment on a GPU. It comes after the work on the thread's stream.
fw_status fw_copy(const struct fw_buffer *from, const struct fw_buffer *to, double timeout);

// The message of this thread's last call that failed. It is valid until the next one fails.
const char *fw_last_error(void);

// Tells more of this thread's last call that failed. Any of the three may be NULL.
//
// After `FW_PEER_LOST`, `peer_id` is the lost node's id, or 0 if that was never learnt, and `rank` is its rank, or -1
// outside a job. `os_error` is the `errno` of a system call that failed, or 0.
void fw_last_error_details(uint64_t *peer_id, int64_t *rank, int32_t *os_error);

// Whether this thread's last call that failed gave `FW_INVALID_ARGUMENT` because a segment had been released.
bool fw_last_error_is_released(void);

// The library's version, as in "1.2.3".
const char *fw_version(void);

// Has every sleeping wait of the process call `check`, on its own thread, at least 20 times a second. NULL ends that.
//
// An interruption has the effect of a time-out, and gives `FW_INTERRUPTED`.
void fw_set_interrupt_check(fw_interrupt_check check, void *context);

// Opens the sending end of channel `tag`, for messages of up to `capacity` elements. It does not wait for a receiver.
fw_status fw_peer_connect_tx(fw_handle peer,
                             uint64_t tag,
                             size_t capacity,
                             fw_dtype dtype,
                             double timeout,
                             fw_handle *sender);

// Opens the receiving end of channel `tag`. It does not wait for a sender, whose type and capacity must be the same.
fw_status fw_peer_connect_rx(fw_handle peer, uint64_t tag, size_t capacity, fw_dtype dtype, fw_handle *receiver);

// Sends a message, and waits for room if the ring is full. Its memory may be reused when this returns.
fw_status fw_sender_write_remote(fw_handle sender, const struct fw_buffer *message, double timeout);

// As `fw_sender_write_remote`, but sends nothing if it would have to wait. `sent` tells which.
fw_status fw_sender_try_write_remote(fw_handle sender, const struct fw_buffer *message, bool *sent);

// Waits for room for `count` elements, and has `fill` write them straight into the ring.
fw_status fw_sender_write_in_place(fw_handle sender, size_t count, fw_fill fill, void *context, double timeout);

// Waits until every message has reached the receiving node, and ends the channel. After a time-out, call it again.
fw_status fw_sender_close(fw_handle sender, double timeout);

// Waits for the next message, copies it to the start of `buffer`, and gives its length in `count`, unless that is
// NULL.
//
// If `buffer` is too short, that is an error and the message stays. After the last message it gives `FW_CLOSED`.
fw_status fw_receiver_read_remote(fw_handle receiver, const struct fw_buffer *buffer, double timeout, size_t *count);

// Waits for the next message and shows it in place, until it is read or consumed or the receiver is freed.
//
// `data` and `count` may be NULL.
fw_status fw_receiver_peek(fw_handle receiver, double timeout, const void **data, size_t *count);

// Waits for the next message, which is the one that `fw_receiver_peek` showed, and discards it.
fw_status fw_receiver_consume(fw_handle receiver, double timeout);

// `fw_peer_connect_tx` as a future.
fw_status fw_peer_connect_tx_async(fw_handle peer,
                                   uint64_t tag,
                                   size_t capacity,
                                   fw_dtype dtype,
                                   double timeout,
                                   fw_handle *sender,
                                   fw_handle event_loop,
                                   fw_handle *future);

// `fw_sender_write_remote` as a future. If it is freed before it is done, or times out, it has sent nothing.
//
// The futures of one sender write in the order of their first polls.
fw_status fw_sender_write_remote_async(fw_handle sender,
                                       const struct fw_buffer *message,
                                       double timeout,
                                       fw_handle event_loop,
                                       fw_handle *future);

// `fw_sender_close` as a future. Writes that are still waiting for room end with `FW_CLOSED`.
fw_status fw_sender_close_async(fw_handle sender, double timeout, fw_handle event_loop, fw_handle *future);

// `fw_receiver_read_remote` as a future. If it is freed before it is done, it has taken no message.
fw_status fw_receiver_read_remote_async(fw_handle receiver,
                                        const struct fw_buffer *buffer,
                                        double timeout,
                                        size_t *count,
                                        fw_handle event_loop,
                                        fw_handle *future);

// `fw_receiver_peek` as a future.
fw_status fw_receiver_peek_async(fw_handle receiver,
                                 double timeout,
                                 const void **data,
                                 size_t *count,
                                 fw_handle event_loop,
                                 fw_handle *future);

// Makes a group of `count` ranks, which include this one. Each of them calls this with the same list and `tag`.
//
// The collectives below take a group, or a job for all its ranks. Nothing else may use their plain memory while they
// run. If ranks disagree on a call, or one gives a bad argument, all get `FW_INVALID_ARGUMENT` and the group goes on.
// After a time-out, an interruption or the loss of a rank, every later call on the group fails.
fw_status fw_job_group(fw_handle job,
                       const size_t *ranks,
                       size_t count,
                       uint64_t tag,
                       double timeout,
                       fw_handle *group);

// Gives the part of `len` elements that `fw_group_reduce_scatter` gives this rank. `start` and `count` may be NULL.
fw_status fw_group_share(fw_handle group, size_t len, size_t *start, size_t *count);

// Waits until every rank of the group has called it. With a job's handle it is `fw_job_barrier`.
fw_status fw_group_barrier(fw_handle group, double timeout);

// `fw_group_barrier` of a group in the background, as a handle for `fw_group_wait`.
fw_status fw_group_barrier_async(fw_handle group, double timeout, fw_handle *pending);

// Gives every rank the `values` of `root`, which is a place in the group. The root's are only read.
fw_status fw_group_broadcast(fw_handle group, const struct fw_buffer *values, size_t root, double timeout);

// `fw_group_broadcast` in the background, as a handle for `fw_group_wait`.
fw_status fw_group_broadcast_async(fw_handle group,
                                   const struct fw_buffer *values,
                                   size_t root,
                                   double timeout,
                                   fw_handle *pending);

// Replaces each of `values` by its reduction over all ranks, with the same bits on each.
//
// The type is an integer, `FW_BOOL`, or a float of 16, 32 or 64 bits. The 16-bit floats accumulate in 32 bits.
fw_status fw_group_allreduce(fw_handle group, const struct fw_buffer *values, fw_reduce op, double timeout);

// `fw_group_allreduce` in the background, as a handle for `fw_group_wait`.
fw_status fw_group_allreduce_async(fw_handle group,
                                   const struct fw_buffer *values,
                                   fw_reduce op,
                                   double timeout,
                                   fw_handle *pending);

// Replaces each of the `values` of `root` by its reduction over all ranks. The others' are only read.
fw_status fw_group_reduce(fw_handle group, const struct fw_buffer *values, fw_reduce op, size_t root, double timeout);

// `fw_group_reduce` in the background, as a handle for `fw_group_wait`.
fw_status fw_group_reduce_async(fw_handle group,
                                const struct fw_buffer *values,
                                fw_reduce op,
                                size_t root,
                                double timeout,
                                fw_handle *pending);

// Fills `output` with every rank's `input`, in the group's order. The two may overlap.
fw_status fw_group_allgather(fw_handle group,
                             const struct fw_buffer *input,
                             const struct fw_buffer *output,
                             double timeout);

// `fw_group_allgather` in the background, as a handle for `fw_group_wait`.
fw_status fw_group_allgather_async(fw_handle group,
                                   const struct fw_buffer *input,
                                   const struct fw_buffer *output,
                                   double timeout,
                                   fw_handle *pending);

// As `fw_group_allgather`, where rank `i` gives `counts[i]` elements. All ranks give the same counts.
fw_status fw_group_allgather_uneven(fw_handle group,
                                    const struct fw_buffer *input,
                                    const struct fw_buffer *output,
                                    const size_t *counts,
                                    double timeout);

// `fw_group_allgather_uneven` in the background, as a handle for `fw_group_wait`.
fw_status fw_group_allgather_uneven_async(fw_handle group,
                                          const struct fw_buffer *input,
                                          const struct fw_buffer *output,
                                          const size_t *counts,
                                          double timeout,
                                          fw_handle *pending);

// Reduces `input` over all ranks, and fills `output`, which may overlap it, with this rank's share of the result.
fw_status fw_group_reduce_scatter(fw_handle group,
                                  const struct fw_buffer *input,
                                  const struct fw_buffer *output,
                                  fw_reduce op,
                                  double timeout);

// `fw_group_reduce_scatter` in the background, as a handle for `fw_group_wait`.
fw_status fw_group_reduce_scatter_async(fw_handle group,
                                        const struct fw_buffer *input,
                                        const struct fw_buffer *output,
                                        fw_reduce op,
                                        double timeout,
                                        fw_handle *pending);

// Fills the `output` of `root` with every rank's `input`, in the group's order. The others' output may be NULL.
fw_status fw_group_gather(fw_handle group,
                          const struct fw_buffer *input,
                          const struct fw_buffer *output,
                          size_t root,
                          double timeout);

// `fw_group_gather` in the background, as a handle for `fw_group_wait`.
fw_status fw_group_gather_async(fw_handle group,
                                const struct fw_buffer *input,
                                const struct fw_buffer *output,
                                size_t root,
                                double timeout,
                                fw_handle *pending);

// Fills each rank's `output` with its part of the `input` of `root`. The others' input may be NULL.
fw_status fw_group_scatter(fw_handle group,
                           const struct fw_buffer *input,
                           const struct fw_buffer *output,
                           size_t root,
                           double timeout);

// `fw_group_scatter` in the background, as a handle for `fw_group_wait`.
fw_status fw_group_scatter_async(fw_handle group,
                                 const struct fw_buffer *input,
                                 const struct fw_buffer *output,
                                 size_t root,
                                 double timeout,
                                 fw_handle *pending);

// Sends part `i` of `input` to rank `i`, and fills part `i` of `output` with what that rank sends here.
//
// Each list of counts has the number of elements for every rank, or is NULL for equal parts. The buffers may overlap.
fw_status fw_group_all_to_all(fw_handle group,
                              const struct fw_buffer *input,
                              const struct fw_buffer *output,
                              const size_t *send_counts,
                              const size_t *recv_counts,
                              double timeout);

// `fw_group_all_to_all` in the background, as a handle for `fw_group_wait`.
fw_status fw_group_all_to_all_async(fw_handle group,
                                    const struct fw_buffer *input,
                                    const struct fw_buffer *output,
                                    const size_t *send_counts,
                                    const size_t *recv_counts,
                                    double timeout,
                                    fw_handle *pending);

// Opens the sending end of a compressed channel, for vectors of up to `capacity` floats.
//
// Each write adds its vector to the sender's rests, then sends and zeroes the entries that pass the threshold.
fw_status fw_peer_connect_compressed_tx(fw_handle peer,
                                        uint64_t tag,
                                        size_t capacity,
                                        fw_threshold kind,
                                        float value,
                                        double timeout,
                                        fw_handle *sender);

// Opens the receiving end of a compressed channel. The sender's capacity must be the same.
fw_status fw_peer_connect_compressed_rx(fw_handle peer, uint64_t tag, size_t capacity, fw_handle *receiver);

// Adds `vector` to the rests and sends one message. If it fails, the rests are as they were.
fw_status fw_compressed_write_remote(fw_handle sender, const float *vector, size_t count, double timeout);

// Sends all the rests as one message.
fw_status fw_compressed_flush_rests(fw_handle sender, double timeout);

// Discards the rests.
fw_status fw_compressed_reset_rests(fw_handle sender);

// Copies the first `count` rests to `rests`, and gives the size of all messages so far. `bytes_sent` may be NULL.
fw_status fw_compressed_state(fw_handle sender, float *rests, size_t count, uint64_t *bytes_sent);

// Sets the threshold of later writes.
fw_status fw_compressed_set_threshold(fw_handle sender, fw_threshold kind, float value);

// As `fw_sender_close`. It does not send the rests.
fw_status fw_compressed_close(fw_handle sender, double timeout);

// Waits for the next message, and fills the `count` floats of `vector` with it and zeros, or with `add` adds it.
//
// `length` gets the length of the vector that was written, unless it is NULL.
fw_status fw_compressed_read_remote(fw_handle receiver,
                                    float *vector,
                                    size_t count,
                                    bool add,
                                    double timeout,
                                    size_t *length);

// Waits for a collective in the background, and gives its status. `ended` says whether that is the call's own, and not
// that of a wait that can be tried again. It may be NULL.
//
// Such a call runs on a thread of the group's, after the earlier calls and before the later ones. It matches the
// blocking form at other ranks, and its time-out counts from when it is made. Its memory, and the handles of its
// segments, must stay valid until it has ended or `pending` is freed. Freeing it sooner cancels it, which fails the
// group.
fw_status fw_group_wait(fw_handle pending, double timeout, bool *ended);

// Creates a RecordIO file. `compressor` is "none", "snappy" or "gzip", and 1 MiB is a good `chunk_size`.
fw_status fw_record_writer_create(fw_string path, fw_string compressor, size_t chunk_size, fw_handle *writer);

// Adds a record of `size` bytes.
fw_status fw_record_writer_write(fw_handle writer, const void *data, size_t size);

// Writes the records so far. Freeing the writer and `exit` do so too, but cannot report an error.
fw_status fw_record_writer_flush(fw_handle writer);

// Opens a RecordIO file. Chunks of more than `chunk_limit` bytes, or than 256 MiB, are refused.
fw_status fw_record_reader_open(fw_string path, size_t chunk_limit, fw_handle *reader);

// Gives a blob of the next records, each after its length as a little-endian `uint32_t`. It is empty at the end.
fw_status fw_record_reader_read(fw_handle reader, fw_handle *blob);

// Creates a sample file with a header of `count` names and types. The rest is as for `fw_record_writer_create`.
fw_status fw_sample_writer_create(fw_string path,
                                  const fw_string *names,
                                  const fw_dtype *dtypes,
                                  size_t count,
                                  fw_string compressor,
                                  size_t chunk_size,
                                  fw_handle *writer);

// Adds a sample: a tensor for each name of the header, in any order.
fw_status fw_sample_writer_write_sample(fw_handle writer,
                                        const fw_string *names,
                                        const struct fw_sample_tensor *tensors,
                                        size_t count);

// Writes the samples so far. Freeing the writer and `exit` do so too, but cannot report an error.
fw_status fw_sample_writer_flush(fw_handle writer);

// Gives one record of a sample file as a batch of one.
fw_status fw_sample_parse(const void *record, size_t size, fw_handle *batch);

// Starts to read `count` sample files or globs, with `threads` decoders and up to `read_ahead` batches waiting.
fw_status fw_feeder_open(const fw_string *files,
                         size_t count,
                         size_t batch_size,
                         uint64_t epochs,
                         bool drop_last,
                         size_t threads,
                         size_t read_ahead,
                         fw_handle *feeder);

// Gives the next batch, or 0 after the last.
fw_status fw_feeder_next(fw_handle feeder, double timeout, fw_handle *batch);

// Gives a batch's number of samples, its epoch, and a blob that lists its names. The first two may be NULL.
fw_status fw_batch_describe(fw_handle batch, size_t *samples, uint64_t *epoch, fw_handle *names);

// Shows the samples' tensors of this name, stacked along a new first dimension, until the batch is freed.
fw_status fw_batch_get_tensor(fw_handle batch, fw_string name, struct fw_sample_tensor *tensor);

// Shows each sample's tensor of this name, whatever their shapes. `count` must be the number of samples.
fw_status fw_batch_ragged(fw_handle batch, fw_string name, struct fw_sample_tensor *tensors, size_t count);

// Makes what joins futures to an event loop. It serves any number of futures, of any nodes.
//
// `descriptor` is readable while one of them has been woken and not yet taken. Watch it, but do not read or close it.
// Freeing the handle closes it.
fw_status fw_event_loop_new(fw_handle *event_loop, int32_t *descriptor);

// Takes up to `capacity` futures that have been woken, oldest first, and gives their number in `count`. Poll each.
fw_status fw_event_loop_take_woken(fw_handle event_loop, fw_handle *futures, size_t capacity, size_t *count);

// Takes a future a step further, and never blocks. Call it once when the future is new, and whenever it is woken.
//
// Once `done` is true, the status is that of the call, and its outputs have been stored. The poll that sets it is the
// one that takes a message, a notice or a peer.
//
// A function that ends in `_async` and takes an `event_loop` gives a future for the call of the same name. Its
// time-out counts from then. All that its pointers point to, outputs too, must stay valid until the future is done or
// freed, and is touched only inside a poll. Freeing a future cancels it, and does not wait.
fw_status fw_future_poll(fw_handle future, bool *done);

// Makes `stream` this thread's stream on the GPU of that ordinal. NULL, the default, is the legacy default stream.
//
// A call that uses memory of that GPU comes after the work that is queued on the stream. The stream must be of the
// GPU's primary context. It must exist until it is replaced, and until the futures that were started under it are
// done.
//
// It starts the driver, and fails if this process cannot use that GPU.
fw_status fw_set_cuda_stream(uint32_t ordinal, void *stream);

// Gives the route to a remote segment.
fw_status fw_remote_route(fw_handle remote, fw_route *route);

// Frees a handle of any kind. Its futures, and calls that are waiting on it in other threads, end with `FW_CLOSED`.
//
// A queue or a sender first delivers what was posted, for as long as the peer is taking it. A node closes when its
// last job, node, pool, peer, queue and channel handle is freed. Freeing a segment's handle does not release its name.
fw_status fw_free(fw_handle handle);

// As `fw_free`, without waiting for any peer.
//
// What a queue or a sender has posted is still delivered, and closing the node or ending the process waits for that.
fw_status fw_free_in_background(fw_handle handle);

// Shows the bytes of a blob, which are valid until it is freed. `size` may be NULL.
//
// A NUL that `size` does not count follows them, so text is a C string. In a list, each string ends with a NUL.
// Copy numbers out with `memcpy`, for they may not be aligned.
fw_status fw_blob_view(fw_handle blob, const void **data, size_t *size);

// Joins the job that the launcher's variables describe. With no launcher it is a job of one.
//
// The settings are as for `fw_node_listen`, and win over the variables.
fw_status fw_job_from_env(const fw_string *settings, size_t count, fw_handle *job);

// Makes a job of nodes that are already listening, given the addresses of all `size` of them in rank order.
fw_status fw_job_from_addresses(fw_handle node, size_t rank, const fw_string *addresses, size_t size, fw_handle *job);

// Gives this rank's number, the number of ranks, and this rank's number on its host. Any of the three may be NULL.
fw_status fw_job_ranks(fw_handle job, size_t *rank, size_t *size, size_t *local_rank);

// Gives a handle of this rank's node.
fw_status fw_job_node(fw_handle job, fw_handle *node);

// Gives the peer that is `rank`, which may be this one. The first call connects.
fw_status fw_job_peer(fw_handle job, size_t rank, double timeout, fw_handle *peer);

// Waits until every rank has called this as often as this one has. After a time-out, the next call goes on waiting.
fw_status fw_job_barrier(fw_handle job, double timeout);

// Ends the job at this rank and keeps its node, which may be in another job afterwards.
//
// Adds to tables that are in flight are finished first. It does not wait for the others to finish.
fw_status fw_job_leave(fw_handle job);

// Leaves the job, and closes its node once what this rank sent has been delivered.
//
// It does not wait for the others to finish.
fw_status fw_job_close(fw_handle job);

// Sends the events up to `level` to `handler`. Call it once, before the first node starts.
fw_status fw_set_log_handler(fw_log_handler handler, void *context, uint32_t level);

// Starts a dataset master on `host:port`, which runs until it is freed.
//
// At most one of `state`, a directory, and `etcd`, a list of servers, is not NULL. `farwrite master` has the defaults
// 10 for `chunks_per_task`, 1200 seconds for `task_timeout`, 3 for `max_failures` and 10 seconds for `takeover`.
fw_status fw_master_start(fw_string address,
                          fw_string state,
                          fw_string etcd,
                          size_t chunks_per_task,
                          double task_timeout,
                          uint32_t max_failures,
                          uint32_t takeover,
                          const fw_string *settings,
                          size_t count,
                          fw_handle *master);

// Gives a blob with the address that clients connect to.
fw_status fw_master_address(fw_handle master, fw_handle *blob);

// Fails if the master has stopped, because it could not read or save its state.
fw_status fw_master_check(fw_handle master);

// Connects to the master at `host:port`, or to whichever leads in `etcd://host:port,host:port/prefix`.
//
// Freeing the client gives back the rest of its task.
fw_status fw_master_client_connect(fw_string address,
                                   const fw_string *settings,
                                   size_t count,
                                   double timeout,
                                   fw_handle *client);

// Gives the master `count` paths or globs. It keeps the first dataset that it gets, and `is_same`, which may be NULL,
// tells whether that is these files.
fw_status fw_master_client_set_dataset(fw_handle client,
                                       const fw_string *files,
                                       size_t count,
                                       double timeout,
                                       bool *is_same);

// Gives the number of the first pass that this client has not read to the end.
fw_status fw_master_client_pass_number(fw_handle client, uint64_t *pass);

// Gives a blob of this trainer's next records of `pass`, laid out as by `fw_record_reader_read`. It shows them again
// until they are consumed.
//
// When the pass is over the blob is empty, or the status is `FW_EXHAUSTED` if the pass dropped tasks.
fw_status fw_master_client_peek(fw_handle client, uint64_t pass, double timeout, fw_handle *blob);

// Says that the first `count` of those records have been handed to the trainer. It does not wait.
fw_status fw_master_client_consume(fw_handle client, uint64_t count);

// Gives a blob of JSON: the numbers `pass_number`, `files`, `records`, `tasks`, `waiting`, `leased` and `done`, and
// `dropped`, a list of tasks with `pass_number`, `path`, `offset`, `records` and `reason`.
fw_status fw_master_client_status(fw_handle client, double timeout, fw_handle *blob);

// Writes `count` tensors to the peer's segments of those names, and flushes.
//
// Every name, type and shape is checked before a byte moves. Unless `notify` is NULL, `counter` of the segment of
// that name is notified once, after all of them.
fw_status fw_peer_push(fw_handle peer,
                       const fw_string *names,
                       const struct fw_tensor *tensors,
                       size_t count,
                       fw_string notify,
                       uint32_t counter,
                       double timeout);

// `fw_peer_push` as a future.
//
// If it is freed, what it has posted goes on. It notifies only if it had posted every tensor.
fw_status fw_peer_push_async(fw_handle peer,
                             const fw_string *names,
                             const struct fw_tensor *tensors,
                             size_t count,
                             fw_string notify,
                             uint32_t counter,
                             double timeout,
                             fw_handle event_loop,
                             fw_handle *future);

// Fills `count` tensors from the peer's segments of those names. It checks as `fw_peer_push` does.
fw_status fw_peer_pull(fw_handle peer,
                       const fw_string *names,
                       const struct fw_tensor *tensors,
                       size_t count,
                       double timeout);

// `fw_peer_pull` as a future. If it is freed, reads into segments go on, and plain memory is not touched again.
fw_status fw_peer_pull_async(fw_handle peer,
                             const fw_string *names,
                             const struct fw_tensor *tensors,
                             size_t count,
                             double timeout,
                             fw_handle event_loop,
                             fw_handle *future);

// Starts a node on `host:port`. Each of the `count` settings is `key=value`, as in "transport=tcp".
//
// A key is a variable's name in lower case and without `FARWRITE_`, or `queue_depth`, `channel_budget` or `backlog`.
fw_status fw_node_listen(fw_string address, const fw_string *settings, size_t count, fw_handle *node);

// Gives a blob with the text that others pass to `fw_node_connect`.
fw_status fw_node_address(fw_handle node, fw_handle *blob);

// Gives the random number that tells this node from every other.
fw_status fw_node_id(fw_handle node, uint64_t *id);

// Gives a handle of the node's pool.
fw_status fw_node_pool(fw_handle node, fw_handle *pool);

// Connects to the node at `address`, which may be this one, and tries again until the deadline.
fw_status fw_node_connect(fw_handle node, fw_string address, double timeout, fw_handle *peer);

// `fw_node_connect` as a future.
fw_status fw_node_connect_async(fw_handle node,
                                fw_string address,
                                double timeout,
                                fw_handle *peer,
                                fw_handle event_loop,
                                fw_handle *future);

// Waits for the next peer that dialled this node. Peers are served whether or not they are accepted.
fw_status fw_node_accept(fw_handle node, double timeout, fw_handle *peer);

// `fw_node_accept` as a future. If it is freed before it is done, it has taken no peer.
fw_status fw_node_accept_async(fw_handle node,
                               double timeout,
                               fw_handle *peer,
                               fw_handle event_loop,
                               fw_handle *future);

// Gives a blob that holds a new `fw_handle` for each peer that is connected now.
fw_status fw_node_peers(fw_handle node, fw_handle *blob);

// Ends every wait on this node, on every thread, and drops its connections. Nothing is delivered first.
fw_status fw_node_abort(fw_handle node);

// Delivers what was posted, takes leave of the peers and stops the node. Segments keep their contents.
fw_status fw_node_close(fw_handle node);

// `fw_node_close` as a future. From its first poll on, a thread closes the node whether or not it is freed.
fw_status fw_node_close_async(fw_handle node, fw_handle event_loop, fw_handle *future);

// Sends the peer's node up to 64 KiB, which it can read once all earlier operations of this queue have taken effect.
//
// It waits while the notices that the peer has not read, from all of this node's queues, fill 1 MiB. Each counts as at
// least 256 bytes.
fw_status fw_queue_send_notice(fw_handle queue, const void *data, size_t size, double timeout);

// `fw_queue_send_notice` as a future. If it is freed before it is done, it has sent nothing.
//
// While it waits for room, later notices wait behind it, and other operations pass it.
fw_status fw_queue_send_notice_async(fw_handle queue,
                                     const void *data,
                                     size_t size,
                                     double timeout,
                                     fw_handle event_loop,
                                     fw_handle *future);

// Waits for the next notice from any peer, and gives a new handle of that peer and a blob of the bytes.
//
// Each comes once, those of one queue in order, and the peers take turns. `blob` is 0 once for each connection that
// has ended, after its last notice.
fw_status fw_node_read_notice(fw_handle node, double timeout, fw_handle *peer, fw_handle *blob);

// `fw_node_read_notice` as a future. If it is freed before it is done, it has taken no notice.
fw_status fw_node_read_notice_async(fw_handle node,
                                    double timeout,
                                    fw_handle *peer,
                                    fw_handle *blob,
                                    fw_handle event_loop,
                                    fw_handle *future);

// As `fw_node_read_notice`, without waiting. `peer` is 0 if there is no notice.
fw_status fw_node_try_read_notice(fw_handle node, fw_handle *peer, fw_handle *blob);

// Gives that node's id, which is cheaper than all of `fw_peer_get_state`.
fw_status fw_peer_id(fw_handle peer, uint64_t *id);

// Gives a peer's state and counters. `size` is `sizeof *state`, since later releases may add fields.
fw_status fw_peer_get_state(fw_handle peer, struct fw_peer_state *state, size_t size);

// Gives a blob that lists at least seven strings: the transport, the peer's address, its host, what errors call it,
// the RDMA device at this end and at that one, and why TCP took the place of verbs. The last three may be empty.
fw_status fw_peer_describe(fw_handle peer, fw_handle *blob);

// Gives the `count` of the rails to the peer, and a blob that lists equally many strings for each, and at least four:
// its end here, its end there, `up` or `down`, and in decimal the bytes that it has carried. Over shm there are none.
fw_status fw_peer_rails(fw_handle peer, size_t *count, fw_handle *blob);

// Gives the peer a name for errors and logs.
fw_status fw_peer_set_label(fw_handle peer, fw_string label);

// Gives the peer's segment of this name, and waits until it is published.
fw_status fw_peer_segment(fw_handle peer, fw_string name, double timeout, fw_handle *remote);

// `fw_peer_segment` as a future.
fw_status fw_peer_segment_async(fw_handle peer,
                                fw_string name,
                                double timeout,
                                fw_handle *remote,
                                fw_handle event_loop,
                                fw_handle *future);

// Gives the peer's segment of this name, or 0 if it has none now.
fw_status fw_peer_find(fw_handle peer, fw_string name, double timeout, fw_handle *remote);

// `fw_peer_find` as a future.
fw_status fw_peer_find_async(fw_handle peer,
                             fw_string name,
                             double timeout,
                             fw_handle *remote,
                             fw_handle event_loop,
                             fw_handle *future);

// Gives a blob that lists the names that the peer has published, oldest first.
fw_status fw_peer_names(fw_handle peer, double timeout, fw_handle *blob);

// `fw_peer_names` as a future.
fw_status fw_peer_names_async(fw_handle peer, double timeout, fw_handle *blob, fw_handle event_loop, fw_handle *future);

// Delivers what was posted and ends the connection. Once this has succeeded, nothing more from that peer lands.
fw_status fw_peer_close(fw_handle peer, double timeout);

// `fw_peer_close` as a future. From its first poll on, the connection closes whether or not it is freed.
fw_status fw_peer_close_async(fw_handle peer, double timeout, fw_handle event_loop, fw_handle *future);

// Ends the connection at once, and every wait on it with `FW_CLOSED`. Nothing is delivered first.
//
// This is no fence: a shm peer that is stopped may still write when it resumes.
fw_status fw_peer_abort(fw_handle peer);

// Gives a future that is done once `fw_table_wait`, `fw_client_wait` or `fw_group_wait` would give the outcome of
// `pending` at once.
fw_status fw_pending_ready_async(fw_handle pending, double timeout, fw_handle event_loop, fw_handle *future);

// Publishes zeroed memory under `name`. The same name and layout again gives the segment that is there.
fw_status fw_pool_alloc(fw_handle pool, fw_string name, const struct fw_layout *layout, fw_handle *segment);

// Publishes the caller's memory under `name`, without copying it.
//
// The memory must stay valid until `let_go(context)`, which is called exactly once, even if this fails: when the
// name's release is over, or the node is gone, and the segment's last handle is freed. `let_go` may be NULL. If the
// name already holds this memory, it is called at once, and the first registration's still applies.
//
// With `FW_CUDA`, `data` is a device pointer, and this first waits for the work on the thread's stream.
fw_status fw_pool_register(fw_handle pool,
                           fw_string name,
                           void *data,
                           const struct fw_layout *layout,
                           fw_let_go let_go,
                           void *context,
                           fw_handle *segment);

// Publishes a part of `parent`, from its element `offset` on, under a name of its own and with its own counters.
fw_status fw_pool_alias(fw_handle pool,
                        fw_string name,
                        fw_handle parent,
                        size_t offset,
                        const struct fw_layout *layout,
                        fw_handle *segment);

// Gives the segment of this name, or 0 if there is none.
fw_status fw_pool_find(fw_handle pool, fw_string name, fw_handle *segment);

// Gives a blob that lists the published names, oldest first.
fw_status fw_pool_names(fw_handle pool, fw_handle *blob);

// Unpublishes `name` at once. Peers' operations may land until the release is done. `release` may be NULL.
fw_status fw_pool_release(fw_handle pool, fw_string name, fw_handle *release);

// Waits until nothing touches the released memory any more.
fw_status fw_release_wait(fw_handle release, double timeout);

// `fw_release_wait` as a future.
fw_status fw_release_wait_async(fw_handle release, double timeout, fw_handle event_loop, fw_handle *future);

// Opens an ordered stream of one-sided operations to a peer.
fw_status fw_peer_queue(fw_handle peer, double timeout, fw_handle *queue);

// `fw_peer_queue` as a future.
fw_status fw_peer_queue_async(fw_handle peer,
                              double timeout,
                              fw_handle *queue,
                              fw_handle event_loop,
                              fw_handle *future);

// Posts `count` operations as one batch. Those before one that fails stay posted. `ticket` may be NULL.
fw_status fw_queue_post(fw_handle queue,
                        const struct fw_operation *operations,
                        size_t count,
                        double timeout,
                        fw_ticket *ticket);

// `fw_queue_post` as a future. The futures of one queue post in the order of their first polls.
//
// If it is freed before it is done, its last operation has had no effect. Earlier ones may have been posted.
fw_status fw_queue_post_async(fw_handle queue,
                              const struct fw_operation *operations,
                              size_t count,
                              double timeout,
                              fw_ticket *ticket,
                              fw_handle event_loop,
                              fw_handle *future);

// Waits until the sources of the operations up to `ticket` may be reused, and the data that they read has arrived.
fw_status fw_queue_wait(fw_handle queue, fw_ticket ticket, double timeout);

// `fw_queue_wait` as a future. It holds up no other call on the queue.
fw_status fw_queue_wait_async(fw_handle queue,
                              fw_ticket ticket,
                              double timeout,
                              fw_handle event_loop,
                              fw_handle *future);

// Waits until everything posted is visible at the target, and every read has arrived.
fw_status fw_queue_flush(fw_handle queue, double timeout);

// `fw_queue_flush` as a future. It holds up no other call on the queue.
//
// It covers the posts of futures that were started before it too, except a notice that is still waiting for room.
fw_status fw_queue_flush_async(fw_handle queue, double timeout, fw_handle event_loop, fw_handle *future);

// Adds `amount`, wrapping, to element `index` of a segment of 64-bit integers. `old` gets its value, or is NULL.
fw_status fw_queue_fetch_add(fw_handle queue,
                             fw_handle remote,
                             size_t index,
                             uint64_t amount,
                             double timeout,
                             uint64_t *old);

// `fw_queue_fetch_add` as a future. If it is freed or times out, it may still take effect. The queue stays usable.
fw_status fw_queue_fetch_add_async(fw_handle queue,
                                   fw_handle remote,
                                   size_t index,
                                   uint64_t amount,
                                   double timeout,
                                   uint64_t *old,
                                   fw_handle event_loop,
                                   fw_handle *future);

// Stores `desired` in element `index` if it holds `expected`. Otherwise as `fw_queue_fetch_add`.
fw_status fw_queue_compare_swap(fw_handle queue,
                                fw_handle remote,
                                size_t index,
                                uint64_t expected,
                                uint64_t desired,
                                double timeout,
                                uint64_t *old);

// `fw_queue_compare_swap` as a future, which is cancelled as that of `fw_queue_fetch_add_async` is.
fw_status fw_queue_compare_swap_async(fw_handle queue,
                                      fw_handle remote,
                                      size_t index,
                                      uint64_t expected,
                                      uint64_t desired,
                                      double timeout,
                                      uint64_t *old,
                                      fw_handle event_loop,
                                      fw_handle *future);

// Copies block `local_indices[i]` of `local` to block `remote_indices[i]` of `remote`, for every `i`, as one
// operation. Then it adds one to `counter` of `remote`, unless that is `FW_NO_COUNTER`. `ticket` may be NULL.
//
// A block has `block` elements, which must divide both ends. With 0 it is one step of the first axis of whichever ends
// are whole segments. Everything is checked before a byte moves. A remote block that is listed twice gets an
// unspecified mix of its sources.
fw_status fw_queue_write_blocks(fw_handle queue,
                                const struct fw_buffer *local,
                                const int64_t *local_indices,
                                size_t local_count,
                                fw_handle remote,
                                const int64_t *remote_indices,
                                size_t remote_count,
                                size_t block,
                                int64_t counter,
                                double timeout,
                                fw_ticket *ticket);

// `fw_queue_write_blocks` as a future. If it is freed before it is done, it has posted nothing.
fw_status fw_queue_write_blocks_async(fw_handle queue,
                                      const struct fw_buffer *local,
                                      const int64_t *local_indices,
                                      size_t local_count,
                                      fw_handle remote,
                                      const int64_t *remote_indices,
                                      size_t remote_count,
                                      size_t block,
                                      int64_t counter,
                                      double timeout,
                                      fw_ticket *ticket,
                                      fw_handle event_loop,
                                      fw_handle *future);

// Copies block `remote_indices[i]` of `remote` to block `local_indices[i]` of `local`, for every `i`, as one
// operation.
//
// Unless `local` is in a segment, this waits for the data. The rest is as for `fw_queue_write_blocks`.
fw_status fw_queue_read_blocks(fw_handle queue,
                               fw_handle remote,
                               const int64_t *remote_indices,
                               size_t remote_count,
                               const struct fw_buffer *local,
                               const int64_t *local_indices,
                               size_t local_count,
                               size_t block,
                               double timeout,
                               fw_ticket *ticket);

// `fw_queue_read_blocks` as a future. If it is freed before it is done, it leaves the local memory as it was.
fw_status fw_queue_read_blocks_async(fw_handle queue,
                                     fw_handle remote,
                                     const int64_t *remote_indices,
                                     size_t remote_count,
                                     const struct fw_buffer *local,
                                     const int64_t *local_indices,
                                     size_t local_count,
                                     size_t block,
                                     double timeout,
                                     fw_ticket *ticket,
                                     fw_handle event_loop,
                                     fw_handle *future);

// Gives a segment's layout and address, which are valid until this handle is freed. Either may be NULL.
//
// Peers may change the memory at any time. With `FW_CUDA` the address is a device pointer.
// `FW_NIC_ATOMICS` is not reported.
fw_status fw_segment_describe(fw_handle segment, struct fw_layout *layout, void **data);

// Gives a remote segment's layout, which is valid until this handle is freed.
fw_status fw_remote_describe(fw_handle remote, struct fw_layout *layout);

// Registers the memory with the node's RDMA device now, not at its first use.
fw_status fw_segment_pin(fw_handle segment);

// Gives the number of notifications that `counter` has had.
fw_status fw_segment_count(fw_handle segment, uint32_t counter, uint64_t *count);

// Adds one to `counter`, as a peer's notification does.
fw_status fw_segment_notify(fw_handle segment, uint32_t counter);

// Waits until `counter` has reached `count`. Unless `peer` is 0, it fails if that is lost. `value` may be NULL.
fw_status fw_segment_wait(fw_handle segment,
                          uint32_t counter,
                          uint64_t count,
                          fw_handle peer,
                          double timeout,
                          uint64_t *value);

// `fw_segment_wait` as a future. Freeing the handle `peer` ends it too.
fw_status fw_segment_wait_async(fw_handle segment,
                                uint32_t counter,
                                uint64_t count,
                                fw_handle peer,
                                double timeout,
                                uint64_t *value,
                                fw_handle event_loop,
                                fw_handle *future);

// Waits until one of the `len` counters from `first` on has reached its own entry of `counts`, and gives its number.
fw_status fw_segment_wait_any(fw_handle segment,
                              uint32_t first,
                              const uint64_t *counts,
                              uint32_t len,
                              double timeout,
                              uint32_t *counter);

// `fw_segment_wait_any` as a future.
fw_status fw_segment_wait_any_async(fw_handle segment,
                                    uint32_t first,
                                    const uint64_t *counts,
                                    uint32_t len,
                                    double timeout,
                                    uint32_t *counter,
                                    fw_handle event_loop,
                                    fw_handle *future);

// The owner's form of `fw_queue_fetch_add`, which is atomic against its peers'.
fw_status fw_segment_fetch_add(fw_handle segment, size_t index, uint64_t amount, uint64_t *old);

// The owner's form of `fw_queue_compare_swap`.
fw_status fw_segment_compare_swap(fw_handle segment, size_t index, uint64_t expected, uint64_t desired, uint64_t *old);

// Makes an empty set of named tensors.
fw_status fw_tensors_new(fw_handle *tensors);

// Adds a copy of the `size` bytes at `data`, as a tensor with `ndim` extents.
fw_status fw_tensors_insert(fw_handle tensors,
                            fw_string name,
                            fw_dtype dtype,
                            const size_t *shape,
                            size_t ndim,
                            const void *data,
                            size_t size);

// Gives a blob that lists the names.
fw_status fw_tensors_names(fw_handle tensors, fw_handle *blob);

// Shows one tensor. The pointers are valid until the set is changed or freed. Any of the four places may be NULL.
fw_status fw_tensors_view(fw_handle tensors,
                          fw_string name,
                          fw_dtype *dtype,
                          const size_t **shape,
                          size_t *ndim,
                          const void **data);

// Starts a worker on `host:port`. The settings are as for `fw_node_listen`.
fw_status fw_worker_start(fw_string address, const fw_string *settings, size_t count, fw_handle *worker);

// Gives a blob with the text that clients connect to.
fw_status fw_worker_address(fw_handle worker, fw_handle *blob);

// Waits for the next request, which is 0 once the worker is to stop. `inputs` is 0 if it asks for the end of a pass.
fw_status fw_worker_next(fw_handle worker, double timeout, fw_handle *inputs, fw_handle *request);

// Answers a request with `outputs`, which is left empty, or with `error` if that is not NULL.
fw_status fw_request_reply(fw_handle request, fw_handle outputs, fw_string error);

// Has `fw_worker_next` give no more requests. `fw_free` then delivers the replies and frees the port.
fw_status fw_worker_stop(fw_handle worker);

// Connects to `worker_count` workers, each of which may have `in_flight` calls unanswered.
fw_status fw_client_connect(const fw_string *workers,
                            size_t worker_count,
                            size_t in_flight,
                            const fw_string *settings,
                            size_t count,
                            double timeout,
                            fw_handle *client);

// Sends a call to a worker, or to `FW_ANY_WORKER`, and gives a handle for `fw_client_wait`.
fw_status fw_client_call_async(fw_handle client,
                               ptrdiff_t worker,
                               fw_handle inputs,
                               double timeout,
                               fw_handle *pending);

// Asks a worker to return and zero what it accumulated, and gives a handle for `fw_client_wait`.
fw_status fw_client_end_pass_async(fw_handle client, size_t worker, double timeout, fw_handle *pending);

// Waits for a call's outputs. A handler's failure is `FW_HANDLER`. Each wait gives a new handle of the same outputs.
fw_status fw_client_wait(fw_handle pending, double timeout, fw_handle *outputs);

// Stops a worker after this client's earlier calls to it.
fw_status fw_client_stop(fw_handle client, size_t worker, double timeout);

// Stops all the workers that are left.
fw_status fw_client_stop_all(fw_handle client, double timeout);

// Gives a blob that holds a `size_t` for each worker that takes calls.
fw_status fw_client_live_workers(fw_handle client, fw_handle *blob);

// Makes a dense vector of `len` values. Every rank makes each table, with the same arguments and in the same order.
//
// Each of the `count` options is `key=value`: solver, mode, init and its parameters, seed, and servers and workers,
// which are ranks with commas between them.
fw_status fw_job_array_table(fw_handle job,
                             fw_string name,
                             size_t len,
                             fw_dtype value_type,
                             const fw_string *options,
                             size_t count,
                             double timeout,
                             fw_handle *table);

// Makes a table of up to `capacity` rows, under keys of `FW_UINT32` or `FW_UINT64`. See `fw_job_array_table`.
fw_status fw_job_kv_table(fw_handle job,
                          fw_string name,
                          size_t capacity,
                          size_t value_len,
                          fw_dtype key_type,
                          fw_dtype value_type,
                          const fw_string *options,
                          size_t count,
                          double timeout,
                          fw_handle *table);

// Fills `values` with the rows of `keys`, or with a whole array, for which there are no keys. A segment, which may be
// on a GPU, is filled through a copy.
fw_status fw_table_get(fw_handle table,
                       const uint64_t *keys,
                       size_t key_count,
                       const struct fw_buffer *values,
                       double timeout);

// Starts `fw_table_get`, and gives a handle for `fw_table_wait`.
fw_status fw_table_get_async(fw_handle table,
                             const uint64_t *keys,
                             size_t key_count,
                             double timeout,
                             fw_handle *pending);

// Gives the solver `gradients`, or a copy of them if they are in a segment.
//
// Each of the `count` options is `key=value`: lr, weight_decay, momentum, dampening, nesterov (0 or 1), lr_decay, eps,
// beta1 or beta2, as its solver takes them.
fw_status fw_table_add(fw_handle table,
                       const uint64_t *keys,
                       size_t key_count,
                       const struct fw_buffer *gradients,
                       const fw_string *options,
                       size_t count,
                       double timeout);

// Starts `fw_table_add` of a copy, and gives a handle for `fw_table_wait`.
fw_status fw_table_add_async(fw_handle table,
                             const uint64_t *keys,
                             size_t key_count,
                             const struct fw_buffer *gradients,
                             const fw_string *options,
                             size_t count,
                             double timeout,
                             fw_handle *pending);

// Waits for a call that was started, and gives its result each time. A get fills `values`, and for an add it may be
// NULL.
fw_status fw_table_wait(fw_handle pending, const struct fw_buffer *values, double timeout);

// Gives the number of rows that a key-value table holds.
fw_status fw_table_rows(fw_handle table, double timeout, size_t *rows);

// Writes the whole table, with its solver's state, to one safetensors file at this rank.
fw_status fw_table_store(fw_handle table, fw_string path, double timeout);

// Replaces the whole table by a checkpoint at this rank. One that is refused changes nothing.
fw_status fw_table_load(fw_handle table, fw_string path, double timeout);

// Finishes this rank's calls. A server then waits until every rank has closed or freed the table, or is lost.
//
// At a rank that is no worker, `FW_DEFAULT_TIMEOUT` waits for as long as that takes. After `fw_free` alone, the shard
// goes on serving for as long as the job is open.
fw_status fw_table_close(fw_handle table, double timeout);

// Offers the weights called `name` on `node`. Freeing the handle withdraws them.
//
// It keeps the last `keep` versions, from 1 to 16, each as a copy. The copy of a GPU's tensor is on that GPU, unless
// `on_host` is true.
fw_status fw_publisher_new(fw_handle node, fw_string name, size_t keep, bool on_host, fw_handle *publisher);

// Copies `count` tensors as this rank's part of `version`, which must be higher than its last.
//
// A tensor that has a `start` is a shard, and its entry of `shapes` points to the `ndim` extents of the whole. If none
// has, `shapes` may be NULL.
fw_status fw_publisher_publish(fw_handle publisher,
                               uint64_t version,
                               const fw_string *names,
                               const struct fw_tensor *tensors,
                               const size_t *const *shapes,
                               size_t count,
                               double timeout);

// Subscribes to the weights called `name`, given the addresses of the `count` publishers' nodes. It does not wait.
fw_status fw_subscriber_new(fw_handle node,
                            fw_string name,
                            const fw_string *addresses,
                            size_t count,
                            fw_handle *subscriber);

// Waits for the version that `wanted` and `version` describe, and fills `count` tensors with their parts of it.
//
// The tensors are as for `fw_publisher_publish`. `fetched` gets the version's number, and may be NULL.
fw_status fw_subscriber_fetch(fw_handle subscriber,
                              fw_wanted wanted,
                              uint64_t version,
                              const fw_string *names,
                              const struct fw_tensor *tensors,
                              const size_t *const *shapes,
                              size_t count,
                              double timeout,
                              uint64_t *fetched);

// Gives the highest version that every publisher has now, if one `exists`. It does not wait for a version.
fw_status fw_subscriber_newest(fw_handle subscriber, double timeout, bool *exists, uint64_t *version);

// Gives the version of the last fetch. None `exists` after a fetch that failed when it had changed a byte.
fw_status fw_subscriber_version(fw_handle subscriber, bool *exists, uint64_t *version);

#ifdef __cplusplus
}  // extern "C"
#endif  // __cplusplus

#endif  /* FARWRITE_H */
