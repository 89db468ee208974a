//! Rank 0 sends every tensor of a model to the other ranks by name, and their checksums are compared.
//!
//!     cargo build --release --bins --examples
//!     target/release/farwrite run -n 2 -- target/release/examples/push_weights FILE.safetensors

use std::process::ExitCode;
use std::time::Instant;

use farwrite::{Byte, DType, Job, Options, Tensor};
use safetensors::SafeTensors;
use safetensors::tensor::TensorView;
use sha2::{Digest, Sha256};

type Result<T = ()> = std::result::Result<T, Box<dyn std::error::Error>>;
type Model<'a> = [(String, TensorView<'a>)];

/// An empty segment, whose counter says that all tensors have arrived.
const DONE: &str = "push_weights done";
/// The tag of the channel that carries the checksums back.
const CHECKSUMS: u64 = 0;

fn main() -> ExitCode {
    run().inspect_err(|error| eprintln!("push_weights: {error}")).map_or(ExitCode::FAILURE, |()| ExitCode::SUCCESS)
}

fn run() -> Result {
    let path = std::env::args_os().nth(1).ok_or("usage: farwrite run -n 2 -- push_weights FILE.safetensors")?;
    let file = std::fs::read(&path).map_err(|cause| format!("cannot read {path:?}: {cause}"))?;
    let model = SafeTensors::deserialize(&file).map_err(|cause| format!("{path:?} is not safetensors: {cause}"))?;
    let mut model = model.tensors();
    model.sort_by(|(left, _), (right, _)| left.cmp(right));

    let job = Job::from_env()?;
    match job.rank() {
        0 if job.size() == 1 => Err("it takes two ranks: start it with `farwrite run -n 2`".into()),
        0 => (1..job.size()).try_for_each(|rank| send(&job, rank, &model)),
        _ => receive(&job, &model),
    }
}

fn send(job: &Job, rank: usize, model: &Model) -> Result {
    let mut tensors = Vec::new();
    for (name, view) in model {
        tensors.push((name.as_str(), Tensor::from_bytes(dtype(view)?, view.shape(), view.data())));
    }
    let peer = job.peer(rank)?;
    peer.segment::<u8>(DONE)?; // It is published last.
    let began = Instant::now();
    peer.push(tensors, Some((DONE, 0)))?;
    let took = began.elapsed();

    let mut checksums = job.connect_rx::<u8>(rank, CHECKSUMS, 32)?;
    for (name, view) in model {
        if *checksums.peek()? != *Sha256::digest(view.data()) {
            return Err(format!("{name:?} differs at rank {rank}").into());
        }
    }
    let (count, bytes) = (model.len(), model.iter().map(|(_, view)| view.data().len()).sum::<usize>());
    let transport = peer.transport();
    println!("pushed {count} tensors, {bytes} bytes, to rank {rank} over {transport} in {took:.1?}; checksums match");
    Ok(())
}

/// Takes only names, types and shapes from the file, as an inference server would from its own copy of the model.
fn receive(job: &Job, model: &Model) -> Result {
    let mut segments = Vec::new();
    for (name, view) in model {
        let options = Options::new().dtype(dtype(view)?).shape(view.shape());
        segments.push(job.pool().alloc_with::<Byte>(name, view.data().len(), options)?);
    }
    job.pool().alloc::<u8>(DONE, 0)?.wait_from(&job.peer(0)?, 0, 1)?;

    let mut checksums = job.connect_tx::<u8>(0, CHECKSUMS, 32)?;
    for segment in segments {
        checksums.write_remote(&Sha256::digest(bytemuck::cast_slice(&segment.to_vec()?))[..])?;
    }
    Ok(())
}

fn dtype(view: &TensorView) -> Result<DType> {
    Ok(format!("{:?}", view.dtype()).parse()?)
}
