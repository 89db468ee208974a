#![no_main]

use std::sync::LazyLock;
use std::time::Duration;

use farwrite::train::weights::{Publisher, Shard, Subscriber, Version};
use farwrite::{Config, Node, Segment, Tensor, within};

const GUARD: f32 = -1.0;

struct Fixture {
    nodes: [Node; 2],
    _publisher: Publisher,
    /// The catalogue, and what it held at first.
    catalogue: (Segment<farwrite::Byte>, Vec<u8>),
}

static FIXTURE: LazyLock<Fixture> = LazyLock::new(|| {
    let mut config = Config::default();
    (config.secret, config.device) = (Some("fuzz".into()), Some("none".into()));
    let nodes = [(); 2].map(|()| Node::listen_with("127.0.0.1:0", &config).unwrap());
    let mut publisher = Publisher::new(&nodes[0], "w").unwrap();
    let half = |row| ("a", Shard::new(Tensor::new(&[1.0f32; 8]).shape(&[2, 4]), &[row, 0], &[4, 4]));
    publisher.publish(1, [half(0), half(2), ("b", Tensor::new(&[7u8; 3]).into())]).unwrap();
    let is_catalogue = |name: &String| name.rsplit('/').next().unwrap().len() == 16;
    let name = nodes[0].pool().names().unwrap().into_iter().find(is_catalogue).unwrap();
    let catalogue = nodes[0].pool().find::<farwrite::Byte>(&name).unwrap().unwrap();
    let sound = catalogue.to_vec().unwrap().iter().map(|byte| byte.0).collect();
    Fixture { nodes, _publisher: publisher, catalogue: (catalogue, sound) }
});

// The input flips bits of a publisher's catalogue. A fetch then fails, or fills its shard and nothing beside it.
libfuzzer_sys::fuzz_target!(|flips: &[u8]| {
    let Fixture { nodes, catalogue: (catalogue, sound), .. } = &*FIXTURE;
    let flips = flips.iter().chain(std::iter::repeat(&0));
    let damaged: Vec<_> = sound.iter().zip(flips).map(|(byte, flip)| farwrite::Byte(byte ^ flip)).collect();
    catalogue.copy_from(0, &damaged).unwrap();

    let mut subscriber = Subscriber::new(&nodes[1], "w", [nodes[0].address()]).unwrap();
    let mut memory = [GUARD; 8];
    let shard = Shard::new(Tensor::new_mut(&mut memory[1..7]).shape(&[3, 2]), &[1, 1], &[4, 4]);
    let fetched = within(Duration::from_millis(20), || subscriber.fetch([("a", shard)], Version::Newest));
    assert!(memory[0] == GUARD && memory[7] == GUARD && (fetched.is_err() || memory[1..7] == [1.0; 6]), "{memory:?}");
});
