#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| farwrite::testing::fuzz_pipe(bytes));
