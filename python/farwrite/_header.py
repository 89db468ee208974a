"""The library's declarations. Generated from include/farwrite.h by ci/header: do not edit."""

import struct
from ctypes import (
    POINTER,
    Structure,
    c_bool,
    c_char_p,
    c_double,
    c_float,
    c_int32,
    c_int64,
    c_size_t,
    c_ssize_t,
    c_uint32,
    c_uint64,
    c_void_p,
)
from typing import Any

FW_DEFAULT_TIMEOUT = -1.0
FW_READ_ONLY = 1
FW_NIC_ATOMICS = 2
FW_IMMUTABLE = 4
FW_CUDA = 8
FW_DEVICE_SHIFT = 16
FW_NO_COUNTER = -1
FW_WRITE = 0
FW_WRITE_NOTIFY = 1
FW_NOTIFY = 2
FW_READ = 3
FW_ANY_WORKER = -1
FW_BYTES = 0
FW_BOOL = 1
FW_UINT8 = 2
FW_UINT16 = 3
FW_UINT32 = 4
FW_UINT64 = 5
FW_INT8 = 6
FW_INT16 = 7
FW_INT32 = 8
FW_INT64 = 9
FW_FLOAT16 = 10
FW_BFLOAT16 = 11
FW_FLOAT32 = 12
FW_FLOAT64 = 13
FW_FLOAT8_E4M3FN = 14
FW_FLOAT8_E5M2 = 15
FW_FLOAT8_E4M3FNUZ = 16
FW_FLOAT8_E5M2FNUZ = 17
FW_FLOAT8_E8M0FNU = 18
FW_FLOAT4_E2M1FN_X2 = 19
FW_COMPLEX32 = 20
FW_COMPLEX64 = 21
FW_COMPLEX128 = 22
FW_OK = 0
FW_TIMEOUT = -1
FW_PEER_LOST = -2
FW_CLOSED = -3
FW_INTERRUPTED = -4
FW_ACCESS_DENIED = -5
FW_INVALID_ARGUMENT = -6
FW_EXHAUSTED = -7
FW_UNAVAILABLE = -8
FW_PROTOCOL = -9
FW_SYSTEM = -10
FW_INTERNAL = -11
FW_CORRUPT = -12
FW_HANDLER = -13
FW_SUM = 0
FW_AVG = 1
FW_MIN = 2
FW_MAX = 3
FW_PRODUCT = 4
FW_BAND = 5
FW_BOR = 6
FW_BXOR = 7
FW_THRESHOLD_NONE = 0
FW_THRESHOLD_CONSTANT = 1
FW_THRESHOLD_TOP_K = 2
FW_ROUTE_NONE = 0
FW_ROUTE_IPC = 1
FW_ROUTE_GPUDIRECT = 2
FW_ROUTE_STAGED = 3
FW_NEWEST = 0
FW_NEWER_THAN = 1
FW_EXACTLY = 2
fw_buffer = struct.Struct("0PPQNNII0P")
"""Packs data, segment, offset, count, dtype, place."""


class fw_sample_tensor(Structure):
    _fields_ = (
        ("data", c_void_p),
        ("size", c_size_t),
        ("shape", POINTER(c_size_t)),
        ("ndim", c_size_t),
        ("dtype", c_uint32),
    )


fw_tensor = struct.Struct("0PPQPPPNII0P")
"""Packs data, segment, shape, strides, start, ndim, dtype, place."""


class fw_peer_state(Structure):
    _fields_ = (
        ("id", c_uint64),
        ("operations", c_uint64),
        ("bytes", c_uint64),
        ("stalls", c_uint64),
        ("errors", c_uint64),
        ("alive", c_bool),
    )


class fw_layout(Structure):
    _fields_ = (
        ("shape", POINTER(c_size_t)),
        ("ndim", c_size_t),
        ("dtype", c_uint32),
        ("counters", c_uint32),
        ("flags", c_uint32),
    )


fw_operation = struct.Struct("0PIIQN0PPQNNII0P0P")
"""Packs kind, counter, remote, offset, local."""
FUNCTIONS: dict[str, tuple[Any, list[Any]]] = {
    "fw_copy": (c_int32, [c_char_p, c_char_p, c_double]),
    "fw_last_error": (c_char_p, []),
    "fw_last_error_details": (None, [POINTER(c_uint64), POINTER(c_int64), POINTER(c_int32)]),
    "fw_last_error_is_released": (c_bool, []),
    "fw_version": (c_char_p, []),
    "fw_set_interrupt_check": (None, [c_void_p, c_void_p]),
    "fw_peer_connect_tx": (c_int32, [c_uint64, c_uint64, c_size_t, c_uint32, c_double, POINTER(c_uint64)]),
    "fw_peer_connect_rx": (c_int32, [c_uint64, c_uint64, c_size_t, c_uint32, POINTER(c_uint64)]),
    "fw_sender_write_remote": (c_int32, [c_uint64, c_char_p, c_double]),
    "fw_sender_try_write_remote": (c_int32, [c_uint64, c_char_p, POINTER(c_bool)]),
    "fw_sender_write_in_place": (c_int32, [c_uint64, c_size_t, c_void_p, c_void_p, c_double]),
    "fw_sender_close": (c_int32, [c_uint64, c_double]),
    "fw_receiver_read_remote": (c_int32, [c_uint64, c_char_p, c_double, POINTER(c_size_t)]),
    "fw_receiver_peek": (c_int32, [c_uint64, c_double, POINTER(c_void_p), POINTER(c_size_t)]),
    "fw_receiver_consume": (c_int32, [c_uint64, c_double]),
    "fw_peer_connect_tx_async": (
        c_int32,
        [c_uint64, c_uint64, c_size_t, c_uint32, c_double, POINTER(c_uint64), c_uint64, POINTER(c_uint64)],
    ),
    "fw_sender_write_remote_async": (c_int32, [c_uint64, c_char_p, c_double, c_uint64, POINTER(c_uint64)]),
    "fw_sender_close_async": (c_int32, [c_uint64, c_double, c_uint64, POINTER(c_uint64)]),
    "fw_receiver_read_remote_async": (
        c_int32,
        [c_uint64, c_char_p, c_double, POINTER(c_size_t), c_uint64, POINTER(c_uint64)],
    ),
    "fw_receiver_peek_async": (
        c_int32,
        [c_uint64, c_double, POINTER(c_void_p), POINTER(c_size_t), c_uint64, POINTER(c_uint64)],
    ),
    "fw_job_group": (c_int32, [c_uint64, POINTER(c_size_t), c_size_t, c_uint64, c_double, POINTER(c_uint64)]),
    "fw_group_share": (c_int32, [c_uint64, c_size_t, POINTER(c_size_t), POINTER(c_size_t)]),
    "fw_group_barrier": (c_int32, [c_uint64, c_double]),
    "fw_group_barrier_async": (c_int32, [c_uint64, c_double, POINTER(c_uint64)]),
    "fw_group_broadcast": (c_int32, [c_uint64, c_char_p, c_size_t, c_double]),
    "fw_group_broadcast_async": (c_int32, [c_uint64, c_char_p, c_size_t, c_double, POINTER(c_uint64)]),
    "fw_group_allreduce": (c_int32, [c_uint64, c_char_p, c_uint32, c_double]),
    "fw_group_allreduce_async": (c_int32, [c_uint64, c_char_p, c_uint32, c_double, POINTER(c_uint64)]),
    "fw_group_reduce": (c_int32, [c_uint64, c_char_p, c_uint32, c_size_t, c_double]),
    "fw_group_reduce_async": (c_int32, [c_uint64, c_char_p, c_uint32, c_size_t, c_double, POINTER(c_uint64)]),
    "fw_group_allgather": (c_int32, [c_uint64, c_char_p, c_char_p, c_double]),
    "fw_group_allgather_async": (c_int32, [c_uint64, c_char_p, c_char_p, c_double, POINTER(c_uint64)]),
    "fw_group_allgather_uneven": (c_int32, [c_uint64, c_char_p, c_char_p, POINTER(c_size_t), c_double]),
    "fw_group_allgather_uneven_async": (
        c_int32,
        [c_uint64, c_char_p, c_char_p, POINTER(c_size_t), c_double, POINTER(c_uint64)],
    ),
    "fw_group_reduce_scatter": (c_int32, [c_uint64, c_char_p, c_char_p, c_uint32, c_double]),
    "fw_group_reduce_scatter_async": (c_int32, [c_uint64, c_char_p, c_char_p, c_uint32, c_double, POINTER(c_uint64)]),
    "fw_group_gather": (c_int32, [c_uint64, c_char_p, c_char_p, c_size_t, c_double]),
    "fw_group_gather_async": (c_int32, [c_uint64, c_char_p, c_char_p, c_size_t, c_double, POINTER(c_uint64)]),
    "fw_group_scatter": (c_int32, [c_uint64, c_char_p, c_char_p, c_size_t, c_double]),
    "fw_group_scatter_async": (c_int32, [c_uint64, c_char_p, c_char_p, c_size_t, c_double, POINTER(c_uint64)]),
    "fw_group_all_to_all": (c_int32, [c_uint64, c_char_p, c_char_p, POINTER(c_size_t), POINTER(c_size_t), c_double]),
    "fw_group_all_to_all_async": (
        c_int32,
        [c_uint64, c_char_p, c_char_p, POINTER(c_size_t), POINTER(c_size_t), c_double, POINTER(c_uint64)],
    ),
    "fw_peer_connect_compressed_tx": (
        c_int32,
        [c_uint64, c_uint64, c_size_t, c_uint32, c_float, c_double, POINTER(c_uint64)],
    ),
    "fw_peer_connect_compressed_rx": (c_int32, [c_uint64, c_uint64, c_size_t, POINTER(c_uint64)]),
    "fw_compressed_write_remote": (c_int32, [c_uint64, c_void_p, c_size_t, c_double]),
    "fw_compressed_flush_rests": (c_int32, [c_uint64, c_double]),
    "fw_compressed_reset_rests": (c_int32, [c_uint64]),
    "fw_compressed_state": (c_int32, [c_uint64, c_void_p, c_size_t, POINTER(c_uint64)]),
    "fw_compressed_set_threshold": (c_int32, [c_uint64, c_uint32, c_float]),
    "fw_compressed_close": (c_int32, [c_uint64, c_double]),
    "fw_compressed_read_remote": (c_int32, [c_uint64, c_void_p, c_size_t, c_bool, c_double, POINTER(c_size_t)]),
    "fw_group_wait": (c_int32, [c_uint64, c_double, POINTER(c_bool)]),
    "fw_record_writer_create": (c_int32, [c_char_p, c_char_p, c_size_t, POINTER(c_uint64)]),
    "fw_record_writer_write": (c_int32, [c_uint64, c_void_p, c_size_t]),
    "fw_record_writer_flush": (c_int32, [c_uint64]),
    "fw_record_reader_open": (c_int32, [c_char_p, c_size_t, POINTER(c_uint64)]),
    "fw_record_reader_read": (c_int32, [c_uint64, POINTER(c_uint64)]),
    "fw_sample_writer_create": (
        c_int32,
        [c_char_p, POINTER(c_char_p), POINTER(c_uint32), c_size_t, c_char_p, c_size_t, POINTER(c_uint64)],
    ),
    "fw_sample_writer_write_sample": (c_int32, [c_uint64, POINTER(c_char_p), POINTER(fw_sample_tensor), c_size_t]),
    "fw_sample_writer_flush": (c_int32, [c_uint64]),
    "fw_sample_parse": (c_int32, [c_void_p, c_size_t, POINTER(c_uint64)]),
    "fw_feeder_open": (
        c_int32,
        [POINTER(c_char_p), c_size_t, c_size_t, c_uint64, c_bool, c_size_t, c_size_t, POINTER(c_uint64)],
    ),
    "fw_feeder_next": (c_int32, [c_uint64, c_double, POINTER(c_uint64)]),
    "fw_batch_describe": (c_int32, [c_uint64, POINTER(c_size_t), POINTER(c_uint64), POINTER(c_uint64)]),
    "fw_batch_get_tensor": (c_int32, [c_uint64, c_char_p, POINTER(fw_sample_tensor)]),
    "fw_batch_ragged": (c_int32, [c_uint64, c_char_p, POINTER(fw_sample_tensor), c_size_t]),
    "fw_event_loop_new": (c_int32, [POINTER(c_uint64), POINTER(c_int32)]),
    "fw_event_loop_take_woken": (c_int32, [c_uint64, POINTER(c_uint64), c_size_t, POINTER(c_size_t)]),
    "fw_future_poll": (c_int32, [c_uint64, POINTER(c_bool)]),
    "fw_set_cuda_stream": (c_int32, [c_uint32, c_void_p]),
    "fw_remote_route": (c_int32, [c_uint64, POINTER(c_uint32)]),
    "fw_free": (c_int32, [c_uint64]),
    "fw_free_in_background": (c_int32, [c_uint64]),
    "fw_blob_view": (c_int32, [c_uint64, POINTER(c_void_p), POINTER(c_size_t)]),
    "fw_job_from_env": (c_int32, [POINTER(c_char_p), c_size_t, POINTER(c_uint64)]),
    "fw_job_from_addresses": (c_int32, [c_uint64, c_size_t, POINTER(c_char_p), c_size_t, POINTER(c_uint64)]),
    "fw_job_ranks": (c_int32, [c_uint64, POINTER(c_size_t), POINTER(c_size_t), POINTER(c_size_t)]),
    "fw_job_node": (c_int32, [c_uint64, POINTER(c_uint64)]),
    "fw_job_peer": (c_int32, [c_uint64, c_size_t, c_double, POINTER(c_uint64)]),
    "fw_job_barrier": (c_int32, [c_uint64, c_double]),
    "fw_job_leave": (c_int32, [c_uint64]),
    "fw_job_close": (c_int32, [c_uint64]),
    "fw_set_log_handler": (c_int32, [c_void_p, c_void_p, c_uint32]),
    "fw_master_start": (
        c_int32,
        [
            c_char_p,
            c_char_p,
            c_char_p,
            c_size_t,
            c_double,
            c_uint32,
            c_uint32,
            POINTER(c_char_p),
            c_size_t,
            POINTER(c_uint64),
        ],
    ),
    "fw_master_address": (c_int32, [c_uint64, POINTER(c_uint64)]),
    "fw_master_check": (c_int32, [c_uint64]),
    "fw_master_client_connect": (c_int32, [c_char_p, POINTER(c_char_p), c_size_t, c_double, POINTER(c_uint64)]),
    "fw_master_client_set_dataset": (c_int32, [c_uint64, POINTER(c_char_p), c_size_t, c_double, POINTER(c_bool)]),
    "fw_master_client_pass_number": (c_int32, [c_uint64, POINTER(c_uint64)]),
    "fw_master_client_peek": (c_int32, [c_uint64, c_uint64, c_double, POINTER(c_uint64)]),
    "fw_master_client_consume": (c_int32, [c_uint64, c_uint64]),
    "fw_master_client_status": (c_int32, [c_uint64, c_double, POINTER(c_uint64)]),
    "fw_peer_push": (c_int32, [c_uint64, POINTER(c_char_p), c_char_p, c_size_t, c_char_p, c_uint32, c_double]),
    "fw_peer_push_async": (
        c_int32,
        [c_uint64, POINTER(c_char_p), c_char_p, c_size_t, c_char_p, c_uint32, c_double, c_uint64, POINTER(c_uint64)],
    ),
    "fw_peer_pull": (c_int32, [c_uint64, POINTER(c_char_p), c_char_p, c_size_t, c_double]),
    "fw_peer_pull_async": (
        c_int32,
        [c_uint64, POINTER(c_char_p), c_char_p, c_size_t, c_double, c_uint64, POINTER(c_uint64)],
    ),
    "fw_node_listen": (c_int32, [c_char_p, POINTER(c_char_p), c_size_t, POINTER(c_uint64)]),
    "fw_node_address": (c_int32, [c_uint64, POINTER(c_uint64)]),
    "fw_node_id": (c_int32, [c_uint64, POINTER(c_uint64)]),
    "fw_node_pool": (c_int32, [c_uint64, POINTER(c_uint64)]),
    "fw_node_connect": (c_int32, [c_uint64, c_char_p, c_double, POINTER(c_uint64)]),
    "fw_node_connect_async": (c_int32, [c_uint64, c_char_p, c_double, POINTER(c_uint64), c_uint64, POINTER(c_uint64)]),
    "fw_node_accept": (c_int32, [c_uint64, c_double, POINTER(c_uint64)]),
    "fw_node_accept_async": (c_int32, [c_uint64, c_double, POINTER(c_uint64), c_uint64, POINTER(c_uint64)]),
    "fw_node_peers": (c_int32, [c_uint64, POINTER(c_uint64)]),
    "fw_node_abort": (c_int32, [c_uint64]),
    "fw_node_close": (c_int32, [c_uint64]),
    "fw_node_close_async": (c_int32, [c_uint64, c_uint64, POINTER(c_uint64)]),
    "fw_queue_send_notice": (c_int32, [c_uint64, c_void_p, c_size_t, c_double]),
    "fw_queue_send_notice_async": (c_int32, [c_uint64, c_void_p, c_size_t, c_double, c_uint64, POINTER(c_uint64)]),
    "fw_node_read_notice": (c_int32, [c_uint64, c_double, POINTER(c_uint64), POINTER(c_uint64)]),
    "fw_node_read_notice_async": (
        c_int32,
        [c_uint64, c_double, POINTER(c_uint64), POINTER(c_uint64), c_uint64, POINTER(c_uint64)],
    ),
    "fw_node_try_read_notice": (c_int32, [c_uint64, POINTER(c_uint64), POINTER(c_uint64)]),
    "fw_peer_id": (c_int32, [c_uint64, POINTER(c_uint64)]),
    "fw_peer_get_state": (c_int32, [c_uint64, POINTER(fw_peer_state), c_size_t]),
    "fw_peer_describe": (c_int32, [c_uint64, POINTER(c_uint64)]),
    "fw_peer_rails": (c_int32, [c_uint64, POINTER(c_size_t), POINTER(c_uint64)]),
    "fw_peer_set_label": (c_int32, [c_uint64, c_char_p]),
    "fw_peer_segment": (c_int32, [c_uint64, c_char_p, c_double, POINTER(c_uint64)]),
    "fw_peer_segment_async": (c_int32, [c_uint64, c_char_p, c_double, POINTER(c_uint64), c_uint64, POINTER(c_uint64)]),
    "fw_peer_find": (c_int32, [c_uint64, c_char_p, c_double, POINTER(c_uint64)]),
    "fw_peer_find_async": (c_int32, [c_uint64, c_char_p, c_double, POINTER(c_uint64), c_uint64, POINTER(c_uint64)]),
    "fw_peer_names": (c_int32, [c_uint64, c_double, POINTER(c_uint64)]),
    "fw_peer_names_async": (c_int32, [c_uint64, c_double, POINTER(c_uint64), c_uint64, POINTER(c_uint64)]),
    "fw_peer_close": (c_int32, [c_uint64, c_double]),
    "fw_peer_close_async": (c_int32, [c_uint64, c_double, c_uint64, POINTER(c_uint64)]),
    "fw_peer_abort": (c_int32, [c_uint64]),
    "fw_pending_ready_async": (c_int32, [c_uint64, c_double, c_uint64, POINTER(c_uint64)]),
    "fw_pool_alloc": (c_int32, [c_uint64, c_char_p, POINTER(fw_layout), POINTER(c_uint64)]),
    "fw_pool_register": (
        c_int32,
        [c_uint64, c_char_p, c_void_p, POINTER(fw_layout), c_void_p, c_void_p, POINTER(c_uint64)],
    ),
    "fw_pool_alias": (c_int32, [c_uint64, c_char_p, c_uint64, c_size_t, POINTER(fw_layout), POINTER(c_uint64)]),
    "fw_pool_find": (c_int32, [c_uint64, c_char_p, POINTER(c_uint64)]),
    "fw_pool_names": (c_int32, [c_uint64, POINTER(c_uint64)]),
    "fw_pool_release": (c_int32, [c_uint64, c_char_p, POINTER(c_uint64)]),
    "fw_release_wait": (c_int32, [c_uint64, c_double]),
    "fw_release_wait_async": (c_int32, [c_uint64, c_double, c_uint64, POINTER(c_uint64)]),
    "fw_peer_queue": (c_int32, [c_uint64, c_double, POINTER(c_uint64)]),
    "fw_peer_queue_async": (c_int32, [c_uint64, c_double, POINTER(c_uint64), c_uint64, POINTER(c_uint64)]),
    "fw_queue_post": (c_int32, [c_uint64, c_char_p, c_size_t, c_double, POINTER(c_uint64)]),
    "fw_queue_post_async": (
        c_int32,
        [c_uint64, c_char_p, c_size_t, c_double, POINTER(c_uint64), c_uint64, POINTER(c_uint64)],
    ),
    "fw_queue_wait": (c_int32, [c_uint64, c_uint64, c_double]),
    "fw_queue_wait_async": (c_int32, [c_uint64, c_uint64, c_double, c_uint64, POINTER(c_uint64)]),
    "fw_queue_flush": (c_int32, [c_uint64, c_double]),
    "fw_queue_flush_async": (c_int32, [c_uint64, c_double, c_uint64, POINTER(c_uint64)]),
    "fw_queue_fetch_add": (c_int32, [c_uint64, c_uint64, c_size_t, c_uint64, c_double, POINTER(c_uint64)]),
    "fw_queue_fetch_add_async": (
        c_int32,
        [c_uint64, c_uint64, c_size_t, c_uint64, c_double, POINTER(c_uint64), c_uint64, POINTER(c_uint64)],
    ),
    "fw_queue_compare_swap": (c_int32, [c_uint64, c_uint64, c_size_t, c_uint64, c_uint64, c_double, POINTER(c_uint64)]),
    "fw_queue_compare_swap_async": (
        c_int32,
        [c_uint64, c_uint64, c_size_t, c_uint64, c_uint64, c_double, POINTER(c_uint64), c_uint64, POINTER(c_uint64)],
    ),
    "fw_queue_write_blocks": (
        c_int32,
        [
            c_uint64,
            c_char_p,
            c_void_p,
            c_size_t,
            c_uint64,
            c_void_p,
            c_size_t,
            c_size_t,
            c_int64,
            c_double,
            POINTER(c_uint64),
        ],
    ),
    "fw_queue_write_blocks_async": (
        c_int32,
        [
            c_uint64,
            c_char_p,
            c_void_p,
            c_size_t,
            c_uint64,
            c_void_p,
            c_size_t,
            c_size_t,
            c_int64,
            c_double,
            POINTER(c_uint64),
            c_uint64,
            POINTER(c_uint64),
        ],
    ),
    "fw_queue_read_blocks": (
        c_int32,
        [c_uint64, c_uint64, c_void_p, c_size_t, c_char_p, c_void_p, c_size_t, c_size_t, c_double, POINTER(c_uint64)],
    ),
    "fw_queue_read_blocks_async": (
        c_int32,
        [
            c_uint64,
            c_uint64,
            c_void_p,
            c_size_t,
            c_char_p,
            c_void_p,
            c_size_t,
            c_size_t,
            c_double,
            POINTER(c_uint64),
            c_uint64,
            POINTER(c_uint64),
        ],
    ),
    "fw_segment_describe": (c_int32, [c_uint64, POINTER(fw_layout), POINTER(c_void_p)]),
    "fw_remote_describe": (c_int32, [c_uint64, POINTER(fw_layout)]),
    "fw_segment_pin": (c_int32, [c_uint64]),
    "fw_segment_count": (c_int32, [c_uint64, c_uint32, POINTER(c_uint64)]),
    "fw_segment_notify": (c_int32, [c_uint64, c_uint32]),
    "fw_segment_wait": (c_int32, [c_uint64, c_uint32, c_uint64, c_uint64, c_double, POINTER(c_uint64)]),
    "fw_segment_wait_async": (
        c_int32,
        [c_uint64, c_uint32, c_uint64, c_uint64, c_double, POINTER(c_uint64), c_uint64, POINTER(c_uint64)],
    ),
    "fw_segment_wait_any": (c_int32, [c_uint64, c_uint32, c_void_p, c_uint32, c_double, POINTER(c_uint32)]),
    "fw_segment_wait_any_async": (
        c_int32,
        [c_uint64, c_uint32, c_void_p, c_uint32, c_double, POINTER(c_uint32), c_uint64, POINTER(c_uint64)],
    ),
    "fw_segment_fetch_add": (c_int32, [c_uint64, c_size_t, c_uint64, POINTER(c_uint64)]),
    "fw_segment_compare_swap": (c_int32, [c_uint64, c_size_t, c_uint64, c_uint64, POINTER(c_uint64)]),
    "fw_tensors_new": (c_int32, [POINTER(c_uint64)]),
    "fw_tensors_insert": (c_int32, [c_uint64, c_char_p, c_uint32, POINTER(c_size_t), c_size_t, c_void_p, c_size_t]),
    "fw_tensors_names": (c_int32, [c_uint64, POINTER(c_uint64)]),
    "fw_tensors_view": (
        c_int32,
        [c_uint64, c_char_p, POINTER(c_uint32), POINTER(POINTER(c_size_t)), POINTER(c_size_t), POINTER(c_void_p)],
    ),
    "fw_worker_start": (c_int32, [c_char_p, POINTER(c_char_p), c_size_t, POINTER(c_uint64)]),
    "fw_worker_address": (c_int32, [c_uint64, POINTER(c_uint64)]),
    "fw_worker_next": (c_int32, [c_uint64, c_double, POINTER(c_uint64), POINTER(c_uint64)]),
    "fw_request_reply": (c_int32, [c_uint64, c_uint64, c_char_p]),
    "fw_worker_stop": (c_int32, [c_uint64]),
    "fw_client_connect": (
        c_int32,
        [POINTER(c_char_p), c_size_t, c_size_t, POINTER(c_char_p), c_size_t, c_double, POINTER(c_uint64)],
    ),
    "fw_client_call_async": (c_int32, [c_uint64, c_ssize_t, c_uint64, c_double, POINTER(c_uint64)]),
    "fw_client_end_pass_async": (c_int32, [c_uint64, c_size_t, c_double, POINTER(c_uint64)]),
    "fw_client_wait": (c_int32, [c_uint64, c_double, POINTER(c_uint64)]),
    "fw_client_stop": (c_int32, [c_uint64, c_size_t, c_double]),
    "fw_client_stop_all": (c_int32, [c_uint64, c_double]),
    "fw_client_live_workers": (c_int32, [c_uint64, POINTER(c_uint64)]),
    "fw_job_array_table": (
        c_int32,
        [c_uint64, c_char_p, c_size_t, c_uint32, POINTER(c_char_p), c_size_t, c_double, POINTER(c_uint64)],
    ),
    "fw_job_kv_table": (
        c_int32,
        [
            c_uint64,
            c_char_p,
            c_size_t,
            c_size_t,
            c_uint32,
            c_uint32,
            POINTER(c_char_p),
            c_size_t,
            c_double,
            POINTER(c_uint64),
        ],
    ),
    "fw_table_get": (c_int32, [c_uint64, c_void_p, c_size_t, c_char_p, c_double]),
    "fw_table_get_async": (c_int32, [c_uint64, c_void_p, c_size_t, c_double, POINTER(c_uint64)]),
    "fw_table_add": (c_int32, [c_uint64, c_void_p, c_size_t, c_char_p, POINTER(c_char_p), c_size_t, c_double]),
    "fw_table_add_async": (
        c_int32,
        [c_uint64, c_void_p, c_size_t, c_char_p, POINTER(c_char_p), c_size_t, c_double, POINTER(c_uint64)],
    ),
    "fw_table_wait": (c_int32, [c_uint64, c_char_p, c_double]),
    "fw_table_rows": (c_int32, [c_uint64, c_double, POINTER(c_size_t)]),
    "fw_table_store": (c_int32, [c_uint64, c_char_p, c_double]),
    "fw_table_load": (c_int32, [c_uint64, c_char_p, c_double]),
    "fw_table_close": (c_int32, [c_uint64, c_double]),
    "fw_publisher_new": (c_int32, [c_uint64, c_char_p, c_size_t, c_bool, POINTER(c_uint64)]),
    "fw_publisher_publish": (
        c_int32,
        [c_uint64, c_uint64, POINTER(c_char_p), c_char_p, POINTER(POINTER(c_size_t)), c_size_t, c_double],
    ),
    "fw_subscriber_new": (c_int32, [c_uint64, c_char_p, POINTER(c_char_p), c_size_t, POINTER(c_uint64)]),
    "fw_subscriber_fetch": (
        c_int32,
        [
            c_uint64,
            c_uint32,
            c_uint64,
            POINTER(c_char_p),
            c_char_p,
            POINTER(POINTER(c_size_t)),
            c_size_t,
            c_double,
            POINTER(c_uint64),
        ],
    ),
    "fw_subscriber_newest": (c_int32, [c_uint64, c_double, POINTER(c_bool), POINTER(c_uint64)]),
    "fw_subscriber_version": (c_int32, [c_uint64, POINTER(c_bool), POINTER(c_uint64)]),
    "fw_python_attach": (c_int32, [c_size_t, c_uint32]),
    "fw_python_raise": (None, []),
    "fw_python_lend_gpu_memory": (c_int32, [c_void_p, POINTER(fw_layout), c_void_p, c_void_p, POINTER(c_uint64)]),
    "fw_python_recall_gpu_memory": (c_int32, [c_uint64]),
    "fw_python_set_cuda_streams": (c_int32, [c_uint32, c_void_p, c_void_p]),
    "fw_python_peer_left_in_order": (c_int32, [c_uint64, POINTER(c_bool)]),
    "fw_python_exit": (None, []),
    "fw_python_let_go": (None, [c_void_p]),
    "fw_python_wait_for_event": (None, []),
    "fw_python_next_event": (c_int32, [POINTER(c_uint64), POINTER(c_uint64)]),
    "fw_python_all_to_all_parts": (c_int32, [c_uint64, c_char_p, c_char_p, c_size_t, c_double]),
    "fw_python_table_finish": (c_int32, [c_uint64, c_double]),
    "fw_python_table_shard": (c_int32, [c_uint64, POINTER(c_uint64)]),
    "fw_python_shard_wait": (c_int32, [c_uint64, c_double]),
}
"""The result and the parameters of each function."""
