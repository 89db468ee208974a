//! Programs that would corrupt memory must not compile. Each is followed by its mended twin, which must, so that
//! none fails for a mere slip of the pen.

macro_rules! refused {
    ($($name:ident: $code:literal ($arguments:literal) $wrong:literal => $right:literal;)*) => {$(
        #[doc = concat!("```compile_fail,", $code, "\nuse farwrite::*;\nfn f(", $arguments, ") -> Result<()> {", $wrong, "; Ok(()) }\n```")]
        #[doc = concat!("```no_run\nuse farwrite::*;\nfn f(", $arguments, ") -> Result<()> {", $right, "; Ok(()) }\n```")]
        mod $name {}
    )*};
}

refused! {
    a_view_cannot_outlive_its_read_guard: "E0505" ("mut rx: Receiver<u8>")
        "let guard = rx.peek()?; let view = &guard[..]; drop(guard); view.len()"
        => "let guard = rx.peek()?; let view = &guard[..]; view.len(); drop(guard)";
    a_receiver_cannot_read_past_a_guard: "E0499" ("mut rx: Receiver<u8>")
        "let first = rx.peek()?; rx.read_remote(&mut [0])?; drop(first)"
        => "let first = rx.peek()?; drop(first); rx.read_remote(&mut [0])?";
    a_receiver_cannot_be_dropped_under_a_guard: "E0505" ("mut rx: Receiver<u8>")
        "let guard = rx.peek()?; drop(rx); guard.len()"
        => "let guard = rx.peek()?; guard.len(); drop(guard); drop(rx)";
    a_read_guard_cannot_be_written: "E0594" ("mut rx: Receiver<u8>") "rx.peek()?[0] = 1" => "let _ = rx.peek()?[0]";
    a_view_cannot_be_written_after_its_commit: "E0505" ("mut tx: Sender<u8>")
        "let mut guard = tx.reserve(1)?; let view = &mut guard[..]; guard.commit()?; view[0] = 1"
        => "let mut guard = tx.reserve(1)?; let view = &mut guard[..]; view[0] = 1; guard.commit()?";
    a_sender_has_one_guard_at_a_time: "E0499" ("mut tx: Sender<u8>")
        "let first = tx.reserve(1)?; tx.reserve(1)?.commit()?; first.commit()?"
        => "let first = tx.reserve(1)?; first.commit()?; tx.reserve(1)?.commit()?";
    a_segment_is_no_slice: "E0608" ("segment: Segment<u8>") "segment[0]" => "segment.get(0)?";
    a_view_is_unsafe: "E0133" ("segment: Segment<u8>") "segment.view()?" => "unsafe { segment.view()? }";
    an_element_takes_any_bytes: "E0277" ("pool: Pool") "pool.alloc::<bool>(\"b\", 1)?" => "pool.alloc::<Bool>(\"b\", 1)?";
}
