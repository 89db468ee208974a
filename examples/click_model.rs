//! A sparse click model on generated data. Its embeddings are in a key-value table, sharded over the ranks, and its
//! dense layers run on a worker. It stores a checkpoint after each pass, and goes on from the newest that it finds.
//!
//!     cargo build --bins --examples
//!     target/debug/farwrite run -n 2 -- target/debug/examples/click_model checkpoints 3
//!     target/debug/farwrite run -n 3 -- target/debug/examples/click_model checkpoints 6

use std::error::Error;
use std::path::{Path, PathBuf};

use farwrite::Job;
use farwrite::train::service::{Client, Handler, HandlerResult, Tensors, Worker};
use farwrite::train::table::{Init, Mode, Solver, Step, TableOptions};

/// A sample has one feature in each field: a user, an item and so on.
const FIELDS: usize = 4;
const FEATURES: u64 = 50;
const EMBEDDING: usize = 4;
const INPUTS: usize = FIELDS * EMBEDDING;
const HIDDEN: usize = 8;
/// Each hidden unit has its inputs' weights, a bias, and its weight in the output.
const UNIT: usize = INPUTS + 2;
/// The samples of one step, over all ranks, and the steps of one pass.
const BATCH: usize = 120;
const STEPS: usize = 20;

/// A number from 0 to 1 that depends on `seed` alone.
fn random(seed: u64) -> f32 {
    let bits = (0..3).fold(seed + 1, |bits, _| (bits ^ bits >> 29).wrapping_mul(0x9e37_79b9_7f4a_7c15));
    (bits >> 40) as f32 / (1 << 24) as f32
}

fn sigmoid(logit: f32) -> f32 {
    1.0 / (1.0 + (-logit).exp())
}

/// A sample's keys, and whether it was clicked. Each feature has a hidden appeal, which the model must learn.
fn sample(number: usize) -> ([u64; FIELDS], f32) {
    let draw = |part: usize| random((1 << 40) + (number * (FIELDS + 1) + part) as u64);
    let keys = std::array::from_fn(|field| (field as u64) << 32 | (draw(field) * FEATURES as f32) as u64);
    let appeal: f32 = keys.iter().map(|&key| 6.0 * random(key) - 3.0).sum();
    (keys, f32::from(draw(FIELDS) < sigmoid(appeal)))
}

/// The dense layers. A call trains them on a batch, and returns the gradients of the batch's embeddings.
struct Layers {
    weights: Vec<f32>,
    loss: f32,
    samples: usize,
}

impl Handler for Layers {
    fn call(&mut self, inputs: Tensors) -> HandlerResult {
        let (rows, clicks) = (inputs.get::<f32>("rows")?, inputs.get::<f32>("clicks")?);
        let (mut of_rows, mut of_weights) = (vec![0.0; rows.len()], vec![0.0; self.weights.len()]);
        for ((row, of_row), click) in rows.chunks(INPUTS).zip(of_rows.chunks_mut(INPUTS)).zip(clicks) {
            let activate = |unit: &[f32]| (row.iter().zip(unit).map(|(x, w)| x * w).sum::<f32>() + unit[INPUTS]).tanh();
            let hidden: Vec<f32> = self.weights.chunks(UNIT).map(activate).collect();
            let chance = sigmoid(self.weights.chunks(UNIT).zip(&hidden).map(|(unit, h)| unit[INPUTS + 1] * h).sum());
            self.loss -= (1.0 - (click - chance).abs()).max(1e-7).ln();
            let error = (chance - click) / BATCH as f32;
            for ((unit, of_unit), h) in self.weights.chunks(UNIT).zip(of_weights.chunks_mut(UNIT)).zip(hidden) {
                let of_sum = error * unit[INPUTS + 1] * (1.0 - h * h);
                for input in 0..INPUTS {
                    of_row[input] += of_sum * unit[input];
                    of_unit[input] += of_sum * row[input];
                }
                of_unit[INPUTS] += of_sum;
                of_unit[INPUTS + 1] += error * h;
            }
        }
        self.weights.iter_mut().zip(of_weights).for_each(|(weight, gradient)| *weight -= 0.2 * gradient);
        self.samples += clicks.len();
        Ok(Tensors::new().with("gradients", inputs.shape("rows")?, &of_rows)?)
    }

    fn end_pass(&mut self) -> HandlerResult {
        let loss = std::mem::take(&mut self.loss) / std::mem::take(&mut self.samples) as f32;
        Ok(Tensors::new().with("loss", &[], &[loss])?.with("weights", &[HIDDEN, UNIT], &self.weights)?)
    }
}

/// Rank 0 runs the worker and tells the others where it is. In production it is a process beside an accelerator.
fn start_worker(job: &Job, weights: Vec<f32>) -> Result<(Option<Worker>, Client), Box<dyn Error>> {
    let mut worker = None;
    if job.rank() == 0 {
        let host = job.node().address().split(',').next().and_then(|first| first.rsplit_once(':')).ok_or("no host")?.0;
        let layers = Layers { weights, loss: 0.0, samples: 0 };
        let started = worker.insert(Worker::start_with(&format!("{host}:0"), job.node().config(), layers)?);
        for rank in 0..job.size() {
            job.connect_tx::<u8>(rank, 0, 1024)?.write_remote(started.address().as_bytes())?;
        }
    }
    let address = String::from_utf8(job.connect_rx::<u8>(0, 0, 1024)?.peek()?.to_vec())?;
    let options = farwrite::train::service::ClientOptions::new().config(job.node().config().clone());
    Ok((worker, Client::connect_with([address], options)?))
}

fn checkpoint(directory: &Path, part: &str, pass: usize) -> PathBuf {
    directory.join(format!("{part}-{pass}.safetensors"))
}

fn main() -> Result<(), Box<dyn Error>> {
    let arguments: Vec<String> = std::env::args().skip(1).collect();
    let [directory, passes] = &arguments[..] else { return Err("usage: click_model DIRECTORY PASSES".into()) };
    let (directory, passes) = (Path::new(directory), passes.parse::<usize>()?);
    std::fs::create_dir_all(directory)?;

    let job = Job::from_env()?;
    let gaussian = |sigma| TableOptions::new().init(Init::Gaussian { mu: 0.0, sigma });
    let options = gaussian(0.05).solver(Solver::Adagrad).mode(Mode::Sync);
    let mut embeddings = job.kv_table::<u64, f32>("embeddings", 1_000_000, EMBEDDING, options)?;
    // The worker's weights as of the last pass, kept in a table for the sake of its checkpoints.
    let mut dense = job.array_table::<f32>("dense", HIDDEN * UNIT, gaussian(0.3).servers(&[0]))?;

    // The dense part is stored last, so a pass that has it is whole.
    let done = (1..=passes).rfind(|&pass| checkpoint(directory, "dense", pass).exists()).unwrap_or(0);
    if job.rank() == 0 && done > 0 {
        embeddings.load(checkpoint(directory, "embeddings", done))?;
        dense.load(checkpoint(directory, "dense", done))?;
        println!("resumed after pass {done}");
    }
    let (worker, client) = start_worker(&job, dense.get()?)?;

    for pass in done + 1..=passes {
        for step in (pass - 1) * STEPS..pass * STEPS {
            let own = (step * BATCH..(step + 1) * BATCH).skip(job.rank()).step_by(job.size());
            let (keys, clicks): (Vec<_>, Vec<_>) = own.map(sample).unzip();
            let rows = embeddings.get(keys.as_flattened())?;
            let batch = Tensors::new().with("rows", &[clicks.len(), INPUTS], &rows)?;
            let outputs = client.call(&batch.with("clicks", &[clicks.len()], &clicks)?)?;
            embeddings.add(keys.as_flattened(), outputs.get("gradients")?, Step::new().lr(0.1))?;
        }
        job.barrier()?;
        if job.rank() == 0 {
            let summary = client.end_pass(0)?;
            println!("pass {pass}: loss {:.4}", summary.get::<f32>("loss")?[0]);
            let change: Vec<_> = summary.get::<f32>("weights")?.iter().zip(dense.get()?).map(|(a, b)| a - b).collect();
            dense.add(&change, Step::new())?;
            embeddings.store(checkpoint(directory, "embeddings", pass))?;
            dense.store(checkpoint(directory, "dense", pass))?;
        }
        job.barrier()?;
    }
    job.barrier()?;
    if let Some(worker) = worker {
        client.stop(0)?;
        worker.wait()?;
    }
    Ok(embeddings.close().and(dense.close())?)
}
