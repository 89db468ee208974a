//! A tokio service with many peers, and no thread for any of them.
//!
//! Clients ask for rows of an embedding table with a notice. The service writes those rows straight into the client's
//! memory, as one list. One client dies on the way, and the others do not notice.
//!
//! `cargo run --example tokio_service`

use std::collections::HashMap;

use farwrite::{Node, Notice, Options, Peer, Result, Segment};
use tokio::sync::mpsc;
use tokio::task::JoinSet;

const ROWS: usize = 10_000;
const WIDTH: usize = 64;
const CLIENTS: usize = 16;
const REQUESTS: u64 = 50;
const BATCH: usize = 32;

/// Reads the notices of all peers in one place, and hands each to its peer's task. It ends when all have gone.
async fn serve(node: Node, table: Segment<f32>) -> Result<()> {
    let mut requests_of = HashMap::new();
    let mut tasks = JoinSet::new();
    let mut gone = 0;
    while gone < CLIENTS {
        let Notice { peer, data, .. } = node.read_notice_async().await?;
        let Some(request) = data else {
            // Its task ends with its line of requests.
            requests_of.remove(&peer.id());
            gone += 1;
            continue;
        };
        let requests = requests_of.entry(peer.id()).or_insert_with(|| {
            // A client has one request under way, so this line stays short.
            let (sender, receiver) = mpsc::unbounded_channel();
            tasks.spawn(serve_peer(peer, table.clone(), receiver));
            sender
        });
        let _ = requests.send(request);
    }
    for outcome in tasks.join_all().await {
        if let Err(error) = outcome {
            println!("gave up on a client: {error}");
        }
    }
    node.close_async().await;
    Ok(())
}

async fn serve_peer(peer: Peer, table: Segment<f32>, mut requests: mpsc::UnboundedReceiver<Vec<u8>>) -> Result<()> {
    let mut queue = peer.queue_async().await?;
    let answer = peer.segment_async::<f32>("answer").await?;
    while let Some(request) = requests.recv().await {
        let rows: Vec<_> = request.as_chunks().0.iter().map(|&bytes| u32::from_le_bytes(bytes)).collect();
        let places: Vec<_> = (0..rows.len()).collect();
        // A row that does not exist is an error here, and no byte moves.
        queue.write_blocks_async(&table, &rows, &answer, &places, None, Some(0)).await?;
    }
    Ok(())
}

/// Gives the number of rows that it got.
async fn client(number: usize, address: String) -> Result<usize> {
    let node = Node::listen("127.0.0.1:0")?;
    let answer = node.pool().alloc_with::<f32>("answer", BATCH * WIDTH, Options::new().shape(&[BATCH, WIDTH]))?;
    let service = node.connect_async(&address).await?;
    let mut queue = service.queue_async().await?;
    let mut received = 0;
    for request in 1..=REQUESTS {
        let rows: Vec<_> = (0..BATCH).map(|place| ((received + place) * 7919 + number) % ROWS).collect();
        let bytes: Vec<_> = rows.iter().flat_map(|&row| (row as u32).to_le_bytes()).collect();
        queue.send_notice_async(&bytes).await?;
        if number == 0 && request == 3 {
            node.abort();
            break;
        }
        answer.wait_from_async(&service, 0, request).await?;
        assert!(answer.to_vec()?.into_iter().eq(rows.iter().flat_map(|&row| embedding(row))));
        received += BATCH;
    }
    node.close_async().await;
    Ok(received)
}

fn embedding(row: usize) -> impl Iterator<Item = f32> {
    (0..WIDTH).map(move |column| (row * WIDTH + column) as f32)
}

#[tokio::main]
async fn main() -> Result<()> {
    let node = Node::listen("127.0.0.1:0")?;
    let values: Vec<_> = (0..ROWS).flat_map(embedding).collect();
    let table = node.pool().adopt_with("table", values, Options::new().shape(&[ROWS, WIDTH]))?;
    let clients: JoinSet<_> = (0..CLIENTS).map(|number| client(number, node.address().into())).collect();
    let (served, received) = tokio::join!(serve(node, table), clients.join_all());
    served?;
    let rows = received.into_iter().sum::<Result<usize>>()?;
    println!("{CLIENTS} clients got {rows} rows, all of them right");
    Ok(())
}
