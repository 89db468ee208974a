//! The symbols of Comprex's `ComprEx.py`. They follow the rules of those in [`super::gaspi`].
#![allow(non_snake_case)]

use std::ffi::c_int;

use super::arguments::array;
use super::collective::compressed::vector_mut;
use super::gaspi::{Environment, Exchanger, Pointer, finalisers, natural, or_exit};
use super::handle::{self, Exclusive, Object, get};
use crate::collective::encoding::{self, Rests};
use crate::{Job, Result, Threshold};

/// The rests and the settings outlast a connection.
struct Comprex {
    ends: Exchanger<u32>,
    state: Exclusive<State>,
}

struct State {
    rests: Rests,
    threshold: Threshold,
    compresses: bool,
}

/// Whether a compressor leaves anything out. The encoding is chosen for each message, by its size.
struct Compressor(bool);

impl Object for Comprex {
    const KIND: &'static str = "Comprex";
}

impl Object for Threshold {
    const KIND: &'static str = "threshold";
    const MAY_BLOCK_IN_DROP: bool = false;
}

impl Object for Compressor {
    const KIND: &'static str = "compressor";
    const MAY_BLOCK_IN_DROP: bool = false;
}

finalisers!(Comprex_del, ThresholdNone_del, ThresholdConst_del, ThresholdTopK_del);
finalisers!(CompressorNone_del, CompressorRLE_del, CompressorIndexPairs_del);

/// Exports each function, with an error ending the process.
macro_rules! symbols {
    ($($(@$unsafety:tt)? fn $symbol:ident($($argument:ident: $type:ty),*) $(-> $result:ty)? $body:block)*) => {$(
        #[unsafe(no_mangle)]
        pub $($unsafety)? extern "C" fn $symbol($($argument: $type),*) $(-> $result)? {
            or_exit(stringify!($symbol), || $body)
        }
    )*};
}

fn change(comprex: Pointer, change: impl FnOnce(&mut State)) -> Result<()> {
    get::<Comprex>(comprex)?.state.with(|state| {
        change(state);
        Ok(())
    })
}

fn value_of(threshold: Pointer) -> Result<f32> {
    Ok(match *get::<Threshold>(threshold)? {
        Threshold::None => 0.0,
        Threshold::Constant(value) | Threshold::TopK(value) => value,
    })
}

/// Writes `vector`, or without one flushes the rests.
fn send(comprex: Pointer, vector: Option<&[f32]>) -> Result<()> {
    let Comprex { ends, state } = &*get(comprex)?;
    let sent = ends.exchange(&ends.tx, Job::connect_tx, |tx| {
        state.with(|State { rests, threshold, compresses }| match vector {
            Some(vector) => rests.write(tx, vector, if *compresses { *threshold } else { Threshold::None }),
            None => rests.flush(tx),
        })
    });
    sent.map(drop)
}

fn receive(comprex: Pointer, vector: &mut [f32], replaces: bool) -> Result<()> {
    let ends = &get::<Comprex>(comprex)?.ends;
    let vector = std::cell::RefCell::new(vector);
    ends.exchange(&ends.rx, Job::connect_rx, |rx| encoding::read(rx, &mut vector.borrow_mut(), replaces)).map(drop)
}

symbols! {
    fn ThresholdNone_new() -> Pointer { Ok(handle::insert(Threshold::None)) }
    fn ThresholdConst_new(limit: f32) -> Pointer { Threshold::Constant(limit).checked().map(handle::insert) }
    fn ThresholdTopK_new(fraction: f32) -> Pointer { Threshold::TopK(fraction).checked().map(handle::insert) }
    fn ThresholdConst_getThreshold(threshold: Pointer) -> f32 { value_of(threshold) }
    fn ThresholdTopK_getThreshold(threshold: Pointer) -> f32 { value_of(threshold) }
    fn CompressorNone_new() -> Pointer { Ok(handle::insert(Compressor(false))) }
    fn CompressorRLE_new() -> Pointer { Ok(handle::insert(Compressor(true))) }
    fn CompressorIndexPairs_new() -> Pointer { Ok(handle::insert(Compressor(true))) }

    fn Comprex_new(environment: Pointer, size: c_int, _size_factor: f32) -> Pointer {
        let (job, len) = (get::<Environment>(environment)?.0, natural(size, "the size")?);
        let ends = Exchanger { job, capacity: encoding::words(len)?, tx: Exclusive::new(None), rx: Exclusive::new(None) };
        let state = State { rests: Rests::new(len)?, threshold: Threshold::None, compresses: true };
        Ok(handle::insert(Comprex { ends, state: Exclusive::new(state) }))
    }

    fn Comprex_setThreshold(comprex: Pointer, threshold: Pointer) {
        let threshold = *get::<Threshold>(threshold)?;
        change(comprex, |state| state.threshold = threshold)
    }

    fn Comprex_setCompressor(comprex: Pointer, compressor: Pointer) {
        let compresses = get::<Compressor>(compressor)?.0;
        change(comprex, |state| state.compresses = compresses)
    }

    fn Comprex_resetRests(comprex: Pointer) {
        change(comprex, |state| state.rests.reset())
    }

    fn Comprex_flushRests(comprex: Pointer) {
        send(comprex, None)
    }

    @unsafe fn Comprex_getRests(comprex: Pointer, vector: *mut f32, size: c_int) {
        // SAFETY: the caller vouches for the vector.
        let vector = unsafe { vector_mut(vector, natural(size, "the size")?) }?;
        change(comprex, |state| {
            vector.fill(0.0);
            vector.iter_mut().zip(state.rests.values()).for_each(|(out, rest)| *out = *rest);
        })
    }

    @unsafe fn Comprex_writeRemote(comprex: Pointer, vector: *const f32, size: c_int) {
        // SAFETY: the caller vouches for the vector.
        send(comprex, Some(unsafe { array(vector, natural(size, "the size")?, "the vector") }?))
    }

    @unsafe fn Comprex_readRemote(comprex: Pointer, vector: *mut f32, size: c_int) {
        // SAFETY: the caller vouches for the vector.
        receive(comprex, unsafe { vector_mut(vector, natural(size, "the size")?) }?, true)
    }

    @unsafe fn Comprex_readRemote_add(comprex: Pointer, vector: *mut f32, size: c_int) {
        // SAFETY: the caller vouches for the vector.
        receive(comprex, unsafe { vector_mut(vector, natural(size, "the size")?) }?, false)
    }

    fn Comprex_connectTx(comprex: Pointer, rank: c_int, tag: c_int) {
        let ends = &get::<Comprex>(comprex)?.ends;
        ends.connect(&ends.tx, Job::connect_tx, rank, tag)
    }

    fn Comprex_connectRx(comprex: Pointer, rank: c_int, tag: c_int) {
        let ends = &get::<Comprex>(comprex)?.ends;
        ends.connect(&ends.rx, Job::connect_rx, rank, tag).map_err(encoding::in_elements)
    }
}

#[unsafe(no_mangle)]
pub extern "C" fn Comprex_connectTo(comprex: Pointer, source: c_int, destination: c_int, tag: c_int) {
    Comprex_connectRx(comprex, source, tag);
    Comprex_connectTx(comprex, destination, tag);
}
