#![no_main]

libfuzzer_sys::fuzz_target!(|input: &[u8]| sconce_engine::check_call_parser(input));
