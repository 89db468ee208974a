//! Trains a small candle network data-parallel, and checks it against one process on the whole batch.
//!
//!     cargo build --manifest-path examples/candle/Cargo.toml
//!     farwrite run -n 3 -- examples/candle/target/debug/farwrite-candle-trainer

use std::ops::Range;

use candle_core::{Device, Tensor, Var};
use farwrite::{Job, Reduce};

type Result<T> = std::result::Result<T, Box<dyn std::error::Error>>;

const BATCH: usize = 100;
const HIDDEN: usize = 24;
const STEPS: usize = 150;
const RATE: f64 = 0.2;
const SHAPES: [(usize, usize); 4] = [(2, HIDDEN), (1, HIDDEN), (HIDDEN, 1), (1, 1)];

/// Two layers, with `tanh` between them.
struct Model(Vec<Var>);

impl Model {
    fn new(mut weights: &[f32]) -> Result<Self> {
        let mut layers = Vec::new();
        for (rows, columns) in SHAPES {
            let values = weights.split_off(..rows * columns).ok_or("too few weights")?;
            layers.push(Var::from_slice(values, (rows, columns), &Device::Cpu)?);
        }
        Ok(Self(layers))
    }

    /// These rows' part of the mean squared error over the batch: its gradients, flat, and then its value.
    fn gradients(&self, rows: Range<usize>) -> Result<Vec<f32>> {
        let points: Vec<f32> = rows.flat_map(|row| [row / 10, row % 10]).map(|at| at as f32 / 4.5 - 1.0).collect();
        let targets: Vec<f32> = points.chunks(2).map(|point| (2.0 * point[0]).sin() * point[1]).collect();
        let points = Tensor::from_vec(points, (targets.len(), 2), &Device::Cpu)?;
        let targets = Tensor::from_slice(&targets, (targets.len(), 1), &Device::Cpu)?;

        let hidden = points.matmul(&self.0[0])?.broadcast_add(&self.0[1])?.tanh()?;
        let outputs = hidden.matmul(&self.0[2])?.broadcast_add(&self.0[3])?;
        let loss = ((outputs - targets)?.sqr()?.sum_all()? / BATCH as f64)?;

        let (gradients, mut flat) = (loss.backward()?, Vec::new());
        for layer in &self.0 {
            flat.extend(gradients.get(layer).ok_or("a layer has no gradient")?.flatten_all()?.to_vec1::<f32>()?);
        }
        flat.push(loss.to_scalar()?);
        Ok(flat)
    }

    /// Runs gradient descent on `rows`, with `combine` between the gradients and the update. Returns each step's loss.
    fn train(&self, rows: Range<usize>, combine: impl Fn(&mut [f32]) -> farwrite::Result<()>) -> Result<Vec<f32>> {
        let step = |_| {
            let mut flat = self.gradients(rows.clone())?;
            combine(&mut flat)?;
            for (layer, gradient) in self.0.iter().zip(Self::new(&flat)?.0) {
                layer.set(&layer.sub(&(gradient.as_tensor() * RATE)?)?)?;
            }
            Ok(flat[flat.len() - 1])
        };
        (0..STEPS).map(step).collect()
    }
}

fn main() -> Result<()> {
    let job = Job::from_env()?;

    // Each rank would start somewhere else, so all take rank 0's weights.
    let count = SHAPES.iter().map(|(rows, columns)| rows * columns).sum();
    let scale = |index| if index < 3 * HIDDEN { 1.5 } else { 0.1 };
    let mut weights: Vec<f32> = (0..count).map(|at| scale(at) * ((at * at + job.rank()) as f32).sin()).collect();
    job.broadcast(&mut weights, 0)?;

    let together = Model::new(&weights)?.train(job.share(BATCH), |flat| job.allreduce(flat, Reduce::Sum))?;

    let alone = Model::new(&weights)?.train(0..BATCH, |_| Ok(()))?;
    let gap = together.iter().zip(&alone).map(|(ours, its)| (ours / its - 1.0).abs()).max_by(f32::total_cmp);
    let (first, last, gap) = (together[0], together[STEPS - 1], gap.ok_or("no steps")?);
    if job.rank() == 0 {
        println!("{} ranks: the loss fell from {first:.5} to {last:.5}, within {gap:.1e} of one process's", job.size());
    }
    if gap < 1e-3 && last < first / 2.0 { Ok(()) } else { Err("the run did not learn as one process does".into()) }
}
