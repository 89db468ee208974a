//! A collective as a C caller asks for it, which runs at once or on the group's thread.

use crate::collective::{Input, Member, Output};
use crate::ffi::arguments::{check_array, required};
use crate::ffi::buffer::{Held, byte_range, check_place, dtype, fw_buffer};
use crate::memory::cuda::Gpu;
use crate::{
    Bool, Byte, C32, C64, C128, DType, Element, Error, F4E2M1x2, F8E4M3, F8E4M3Fnuz, F8E5M2, F8E5M2Fnuz, F8E8M0, Job,
    Reduce, Result, bf16, f16,
};

/// The call, with its arguments other than the buffers.
pub(super) enum Verb {
    Barrier,
    Broadcast { root: usize },
    Allreduce(Reduce),
    Reduce { op: Reduce, root: usize },
    Allgather,
    AllgatherUneven { counts: Vec<usize> },
    ReduceScatter(Reduce),
    Gather { root: usize },
    Scatter { root: usize },
    AllToAll { sent: Option<Vec<usize>>, expected: Option<Vec<usize>> },
}

/// A call that works in place has only an `output`.
pub(super) struct Request {
    pub verb: Verb,
    pub input: Option<fw_buffer>,
    pub output: Option<fw_buffer>,
}

/// The outer level fails for a bad argument, before the call has started.
pub(super) type Attempt = Result<Result<()>>;

/// Evaluates `$body` with `$T` as the type of `$dtype`, which must be one that can be reduced.
macro_rules! reducible {
    ($dtype:expr, $T:ident => $body:expr) => {
        reducible!($dtype, $T => $body;
            F16 f16, BF16 bf16, F32 f32, F64 f64, I32 i32, I64 i64, I8 i8, I16 i16, U8 u8, U16 u16, U32 u32, U64 u64,
            Bool Bool; other => {
            Err(Error::InvalidArgument(format!(
                "{other} cannot be reduced; the types that can are the integers, bool, and floats of 16 to 64 bits"
            )))
        })
    };
    ($dtype:expr, $T:ident => $body:expr; $($variant:ident $type:ty),*; $other:pat => $otherwise:expr) => {
        match $dtype {
            $(DType::$variant => {
                type $T = $type;
                $body
            })*
            $other => $otherwise,
        }
    };
}

/// As `reducible!`, for every type.
macro_rules! any_type {
    ($dtype:expr, $T:ident => $body:expr) => {
        reducible!($dtype, $T => $body;
            Bytes Byte, F8E4M3 F8E4M3, F8E5M2 F8E5M2, F8E4M3Fnuz F8E4M3Fnuz, F8E5M2Fnuz F8E5M2Fnuz,
            F8E8M0 F8E8M0, F4E2M1x2 F4E2M1x2, C32 C32, C64 C64, C128 C128;
            other => reducible!(other, $T => $body))
    };
}

/// A checked [`fw_buffer`] of a type known at compile time.
enum Typed<T> {
    Plain(*mut T, usize),
    Shared(Held, std::ops::Range<usize>),
}

impl<T: Element> Typed<T> {
    fn new(buffer: Option<&fw_buffer>, what: &str) -> Result<Self> {
        let buffer = required(buffer, what)?;
        if dtype(buffer.dtype)? != T::DTYPE {
            return Err(dtype(buffer.dtype)?.mismatch(T::DTYPE, what));
        }
        check_place(buffer.place)?;
        if buffer.segment == 0 {
            buffer.local(what, T::DTYPE)?;
            check_array(buffer.data.cast::<T>(), buffer.count, what)?;
            let data = if buffer.count == 0 { std::ptr::dangling_mut() } else { buffer.data.cast() };
            return Ok(Self::Plain(data, buffer.count));
        }
        let segment = Held::get(buffer.segment, T::DTYPE)?;
        let entry = segment.entry();
        byte_range(&entry.name, T::DTYPE, entry.meta.bytes / size_of::<T>(), buffer.offset, buffer.count)?;
        Ok(Self::Shared(segment, buffer.offset..buffer.offset + buffer.count))
    }

    fn addresses(&self) -> std::ops::Range<usize> {
        let (start, len) = match self {
            Self::Plain(data, len) => (data.addr(), *len),
            Self::Shared(segment, range) => (segment.slice::<T>(range.clone()).address(), range.len()),
        };
        start..start + len * size_of::<T>()
    }

    fn overlaps(&self, other: &Self) -> bool {
        let (own, other) = (self.addresses(), other.addresses());
        own.start.max(other.start) < own.end.min(other.end)
    }

    fn none() -> Self {
        Self::Plain(std::ptr::dangling_mut(), 0)
    }

    fn input(&self) -> Input<'_, T> {
        match self {
            // SAFETY: the pointer was checked, and the C caller keeps everything else off the memory during the call.
            Self::Plain(data, len) => Input::Plain(unsafe { std::slice::from_raw_parts(*data, *len) }),
            Self::Shared(segment, range) => Input::Shared(segment.slice(range.clone())),
        }
    }

    fn output(&mut self) -> Output<'_, T> {
        match self {
            // SAFETY: as for `input`, and a call that has an input too never has both in use if they overlap.
            Self::Plain(data, len) => Output::Plain(unsafe { std::slice::from_raw_parts_mut(*data, *len) }),
            Self::Shared(segment, range) => Output::Shared(segment.slice(range.clone())),
        }
    }
}

fn type_of(buffer: Option<&fw_buffer>) -> Result<DType> {
    dtype(required(buffer, "the buffer")?.dtype)
}

impl Request {
    pub fn new(verb: Verb, [input, output]: [Option<&fw_buffer>; 2]) -> Self {
        Self { verb, input: input.copied(), output: output.copied() }
    }

    pub fn gpus(&self) -> [Option<&'static Gpu>; 2] {
        let in_segment = |buffer: Option<fw_buffer>| buffer.filter(|buffer| buffer.segment != 0);
        let gpu = |buffer: fw_buffer| Held::get(buffer.segment, DType::Bytes).ok()?.entry().extent.gpu();
        [self.input, self.output].map(|buffer| in_segment(buffer).and_then(gpu))
    }

    pub fn run(&self, member: &mut Member, job: &Job) -> Attempt {
        let (input, output) = (self.input.as_ref(), self.output.as_ref());
        match self.verb {
            Verb::Barrier => Ok(member.barrier(job)),
            Verb::Broadcast { root } => any_type!(type_of(output)?, T => {
                let mut values = Typed::<T>::new(output, "the buffer")?;
                Ok(match root == member.rank() {
                    true => member.broadcast_from_here(job, values.input()),
                    false => member.broadcast(job, values.output(), root),
                })
            }),
            Verb::Allreduce(op) => reducible!(type_of(output)?, T => {
                Ok(member.allreduce(job, Typed::<T>::new(output, "the buffer")?.output(), op))
            }),
            Verb::Reduce { op, root } => reducible!(type_of(output)?, T => {
                let mut values = Typed::<T>::new(output, "the buffer")?;
                Ok(match root == member.rank() {
                    true => member.reduce(job, values.output(), op, root),
                    false => member.reduce_towards(job, values.input(), op, root),
                })
            }),
            Verb::ReduceScatter(op) => reducible!(type_of(input)?, T => {
                let (input, mut output) = (Typed::<T>::new(input, "the input")?, Typed::<T>::new(output, "the output")?);
                if !input.overlaps(&output) {
                    return Ok(member.reduce_scatter(job, input.input(), output.output(), op));
                }
                output.output().check()?;
                let len = output.addresses().len() / size_of::<T>();
                let share = member.reduce_scatter_aside(job, input.input(), len, op);
                Ok(share.and_then(|share| output.output().copy_from(0, &share)))
            }),
            Verb::Scatter { .. } => any_type!(type_of(output)?, T => self.copy::<T>(member, job)),
            _ => any_type!(type_of(input)?, T => self.copy::<T>(member, job)),
        }
    }

    /// The calls that only copy an input to an output.
    fn copy<T: Element>(&self, member: &mut Member, job: &Job) -> Attempt {
        let input = match self.verb {
            Verb::Scatter { root } if root != member.rank() => Typed::<T>::none(),
            _ => Typed::new(self.input.as_ref(), "the input")?,
        };
        let mut output = match self.verb {
            Verb::Gather { root } if root != member.rank() => Typed::none(),
            _ => Typed::new(self.output.as_ref(), "the output")?,
        };
        let mut copy = None;
        if input.overlaps(&output) {
            let (from, to) = (input.addresses(), output.addresses());
            let is_own_part = from.len().checked_mul(member.size()) == Some(to.len())
                && from.start == to.start + member.rank() * from.len();
            if matches!(self.verb, Verb::Allgather) && is_own_part {
                return Ok(member.allgather(job, None, output.output()));
            }
            copy = Some(input.input().to_vec()?);
        }
        let (input, output) = (copy.as_deref().map_or_else(|| input.input(), Input::Plain), output.output());
        Ok(match &self.verb {
            Verb::AllgatherUneven { counts } => member.allgather_uneven(job, input, output, counts),
            Verb::Gather { root } => member.gather(job, input, output, *root),
            Verb::Scatter { root } => member.scatter(job, input, output, *root),
            Verb::AllToAll { sent, expected } => {
                member.all_to_all(job, input, output, sent.as_deref(), expected.as_deref())
            }
            _ => member.allgather(job, Some(input), output),
        })
    }
}

/// An all-to-all whose parts lie apart. Each list has one for every member.
pub(super) fn all_to_all_parts(member: &mut Member, job: &Job, inputs: &[fw_buffer], outputs: &[fw_buffer]) -> Attempt {
    if inputs.len() != member.size() {
        return Err(Error::InvalidArgument(format!("there are {} parts for {} ranks", inputs.len(), member.size())));
    }
    any_type!(type_of(inputs.first())?, T => {
        let typed = |parts: &[fw_buffer], what| -> Result<Vec<Typed<T>>> {
            parts.iter().map(|part| Typed::new(Some(part), what)).collect()
        };
        exchange(member, job, &typed(inputs, "an input")?, &mut typed(outputs, "an output")?)
    })
}

fn exchange<T: Element>(member: &mut Member, job: &Job, inputs: &[Typed<T>], outputs: &mut [Typed<T>]) -> Attempt {
    let mut filled: Vec<_> = outputs.iter().map(Typed::addresses).filter(|range| !range.is_empty()).collect();
    filled.sort_unstable_by_key(|range| range.start);
    if filled.windows(2).any(|pair| pair[0].end > pair[1].start) {
        return Err(Error::InvalidArgument("two of the outputs overlap".into()));
    }
    let mut copies = Vec::with_capacity(inputs.len());
    for input in inputs {
        let own = input.addresses();
        let is_overlapped = filled
            .get(filled.partition_point(|range| range.end <= own.start))
            .is_some_and(|range| range.start < own.end);
        copies.push(is_overlapped.then(|| input.input().to_vec()).transpose()?);
    }
    let inputs =
        inputs.iter().zip(&copies).map(|(input, copy)| copy.as_deref().map_or_else(|| input.input(), Input::Plain));
    Ok(member.all_to_all_parts(job, inputs.collect(), outputs.iter_mut().map(Typed::output).collect()))
}
