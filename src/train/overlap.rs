//! The collectives as calls in flight, which overlap with the caller's own work.

use std::sync::{Arc, LazyLock};

use super::Pending;
use crate::collective::{Input, Member, Output, Turns};
use crate::memory::cuda::{Gpu, caller};
use crate::{Element, Group, Job, Reduce, Reducible, Result, Segment};

/// What a collective in flight can hold: a `Vec`, which its [`Pending`] gives back, or a [`Segment`].
pub trait OwnedBuffer<T: Element>: sealed::OwnedBuffer<T> + Send + 'static {}

mod sealed {
    use super::{Input, Output};

    pub trait OwnedBuffer<T> {
        fn input(&self) -> Input<'_, T>;
        fn output(&mut self) -> Output<'_, T>;
    }
}

impl<T: Element> OwnedBuffer<T> for Vec<T> {}
impl<T: Element> sealed::OwnedBuffer<T> for Vec<T> {
    fn input(&self) -> Input<'_, T> {
        Input::Plain(self)
    }

    fn output(&mut self) -> Output<'_, T> {
        Output::Plain(self)
    }
}

impl<T: Element> OwnedBuffer<T> for Segment<T> {}
impl<T: Element> sealed::OwnedBuffer<T> for Segment<T> {
    fn input(&self) -> Input<'_, T> {
        Input::Shared(self.slice(..))
    }

    fn output(&mut self) -> Output<'_, T> {
        Output::Shared(self.slice(..))
    }
}

fn gpu_of<T: Element>(buffer: &impl OwnedBuffer<T>) -> Option<&'static Gpu> {
    buffer.input().shared()?.gpu()
}

/// Starts `call`, under the caller's deadline and after the work that it has queued on `gpus`.
pub(crate) fn start<B: Send + 'static>(
    (turns, job): (&Turns, &Job),
    gpus: [Option<&'static Gpu>; 2],
    buffers: B,
    call: impl FnOnce(&mut B, &mut Member, &Job) -> Result<()> + Send + 'static,
) -> Pending<B> {
    static WHAT: LazyLock<Arc<str>> = LazyLock::new(|| "a collective to end".into());
    let (promise, pending) = Pending::new(job.node(), &WHAT, None);
    let (deadline, marks) = (job.node().deadline(), caller::marks(gpus.into_iter().flatten()));
    let run = move |buffers: &mut B, member: &mut Member, job: &Job| {
        let reach = |mark| caller::wait_for(mark, deadline, || job.node().check());
        deadline.enter(|| match marks.and_then(|marks| marks.into_iter().try_for_each(reach)) {
            Ok(()) => call(buffers, member, job),
            Err(error) => Err(member.refuse(job, error)),
        })
    };
    turns.start(job, buffers, run, |buffers, outcome| promise.give_back(buffers, outcome));
    pending
}

/// The same methods for a group and for a whole job.
macro_rules! calls_in_flight {
    ($self:ident, $receiver:ty, $among:expr) => {
        /// [`broadcast`](Self::broadcast) in the background.
        pub fn broadcast_async<T: Element, B: OwnedBuffer<T>>($self: $receiver, values: B, root: usize) -> Pending<B> {
            start($among, [gpu_of(&values), None], values, move |values, member, job| {
                member.broadcast(job, values.output(), root)
            })
        }

        /// [`allreduce`](Self::allreduce) in the background.
        ///
        /// Like each of these calls, it returns at once and runs on a thread of the group's, after the earlier calls
        /// and before the later ones. It matches the blocking form at other ranks. Its deadline counts from now.
        ///
        /// ```
        /// let sums = farwrite::Job::local(2, |job| {
        ///     let mut pending = job.allreduce_async(vec![1.0f32, 2.0], farwrite::Reduce::Sum);
        ///     // Compute here.
        ///     pending.wait()
        /// })?;
        /// assert_eq!(sums[0], Ok(vec![2.0, 4.0]));
        /// # Ok::<(), farwrite::Error>(())
        /// ```
        pub fn allreduce_async<T: Reducible, B: OwnedBuffer<T>>($self: $receiver, values: B, op: Reduce) -> Pending<B> {
            start($among, [gpu_of(&values), None], values, move |values, member, job| {
                member.allreduce(job, values.output(), op)
            })
        }

        /// [`reduce`](Self::reduce) in the background.
        pub fn reduce_async<T: Reducible, B: OwnedBuffer<T>>(
            $self: $receiver,
            values: B,
            op: Reduce,
            root: usize,
        ) -> Pending<B> {
            start($among, [gpu_of(&values), None], values, move |values, member, job| {
                member.reduce(job, values.output(), op, root)
            })
        }

        /// [`allgather`](Self::allgather) in the background.
        pub fn allgather_async<T: Element, I: OwnedBuffer<T>, O: OwnedBuffer<T>>(
            $self: $receiver,
            input: I,
            output: O,
        ) -> Pending<(I, O)> {
            start($among, [gpu_of(&input), gpu_of(&output)], (input, output), |(input, output), member, job| {
                member.allgather(job, Some(input.input()), output.output())
            })
        }

        /// [`allgather_uneven`](Self::allgather_uneven) in the background.
        pub fn allgather_uneven_async<T: Element, I: OwnedBuffer<T>, O: OwnedBuffer<T>>(
            $self: $receiver,
            input: I,
            output: O,
            counts: &[usize],
        ) -> Pending<(I, O)> {
            let counts = counts.to_vec();
            start($among, [gpu_of(&input), gpu_of(&output)], (input, output), move |(input, output), member, job| {
                member.allgather_uneven(job, input.input(), output.output(), &counts)
            })
        }

        /// [`reduce_scatter`](Self::reduce_scatter) in the background.
        pub fn reduce_scatter_async<T: Reducible, I: OwnedBuffer<T>, O: OwnedBuffer<T>>(
            $self: $receiver,
            input: I,
            output: O,
            op: Reduce,
        ) -> Pending<(I, O)> {
            start($among, [gpu_of(&input), gpu_of(&output)], (input, output), move |(input, output), member, job| {
                member.reduce_scatter(job, input.input(), output.output(), op)
            })
        }

        /// [`gather`](Self::gather) in the background.
        pub fn gather_async<T: Element, I: OwnedBuffer<T>, O: OwnedBuffer<T>>(
            $self: $receiver,
            input: I,
            output: O,
            root: usize,
        ) -> Pending<(I, O)> {
            start($among, [gpu_of(&input), gpu_of(&output)], (input, output), move |(input, output), member, job| {
                member.gather(job, input.input(), output.output(), root)
            })
        }

        /// [`scatter`](Self::scatter) in the background.
        pub fn scatter_async<T: Element, I: OwnedBuffer<T>, O: OwnedBuffer<T>>(
            $self: $receiver,
            input: I,
            output: O,
            root: usize,
        ) -> Pending<(I, O)> {
            start($among, [gpu_of(&input), gpu_of(&output)], (input, output), move |(input, output), member, job| {
                member.scatter(job, input.input(), output.output(), root)
            })
        }

        /// [`all_to_all`](Self::all_to_all) in the background.
        pub fn all_to_all_async<T: Element, I: OwnedBuffer<T>, O: OwnedBuffer<T>>(
            $self: $receiver,
            input: I,
            output: O,
            send_counts: Option<&[usize]>,
            recv_counts: Option<&[usize]>,
        ) -> Pending<(I, O)> {
            let (sent, expected) = (send_counts.map(<[_]>::to_vec), recv_counts.map(<[_]>::to_vec));
            start($among, [gpu_of(&input), gpu_of(&output)], (input, output), move |(input, output), member, job| {
                member.all_to_all(job, input.input(), output.output(), sent.as_deref(), expected.as_deref())
            })
        }
    };
}

impl Group {
    /// [`barrier`](Self::barrier) in the background.
    pub fn barrier_async(&mut self) -> Pending<()> {
        start((&self.turns, &self.job), [None; 2], (), |(), member, job| member.barrier(job))
    }

    calls_in_flight!(self, &mut Self, (&self.turns, &self.job));
}

impl Job {
    calls_in_flight!(self, &Self, (self.turns(), self));
}
