//! Choosing a port, an address and a partition.

use farwrite::Result;
use farwrite::testing::SimAddress::{Floating, Foreign, LinkLocal, V4, V6};
use farwrite::testing::{SimGid, SimNic};

use crate::{Pair, assert_mentions, nic, node};

fn roce(gids: &[SimGid]) -> SimNic {
    nic("mlx5-roce", |profile| profile.gids = gids.into())
}

#[test]
fn odd_gid_tables_connect_on_roce_v2() -> Result<()> {
    let (v1, v2) = (SimGid::v1, SimGid::v2);
    let holes = [v1(0, LinkLocal), v2(1, LinkLocal), v1(8, V4), v2(13, V4)];
    let only_ipv6 = [v1(0, LinkLocal), v2(1, LinkLocal), v1(2, V6), v2(3, V6)];
    let both = [v2(2, V6), v1(4, V4), v2(5, V4), v2(255, LinkLocal)];
    for (near, far, indices) in [
        (&holes, &holes, (13, 13)),
        (&only_ipv6, &only_ipv6, (3, 3)),
        (&holes, &both, (13, 5)),
        (&both, &only_ipv6, (2, 3)),
        (&holes, &only_ipv6, (1, 1)),
    ] {
        let (near, far) = (roce(near), roce(far));
        Pair::new(&near, &far)?.exchange(5000)?;
        assert_eq!((near.counts().last_address.0, far.counts().last_address.0), (Some(indices.0), Some(indices.1)));
    }
    Ok(())
}

#[test]
fn nccls_gid_index_leaves_infiniband_alone_and_is_named_where_it_fails() -> Result<()> {
    const NAME: &str = "addressing::nccls_gid_index_leaves_infiniband_alone_and_is_named_where_it_fails";
    if std::env::var("NCCL_IB_GID_INDEX").as_deref() != Ok("3") {
        let mut again = std::process::Command::new(std::env::current_exe().unwrap());
        let output = again.args(["--exact", NAME]).env("NCCL_IB_GID_INDEX", "3").output().unwrap();
        let said = String::from_utf8_lossy(&output.stdout);
        assert!(said.contains(" 1 passed"), "{said}");
        return Ok(());
    }
    let infiniband = nic("mlx5-ib", |_| ());
    Pair::new(&infiniband, &infiniband)?.exchange(100)?;
    assert_mentions(&node(&[&roce(&[SimGid::v2(7, V4)])], |_| ()).unwrap_err(), &["NCCL_IB_GID_INDEX=3"]);
    Ok(())
}

#[test]
fn a_forced_gid_index_is_used_or_refused_with_the_valid_ones() -> Result<()> {
    let card = roce(&[SimGid::v1(2, V4), SimGid::v2(7, V4)]);
    let forced = |index| node(&[&card], |config| config.gid_index = Some(index));
    assert_mentions(&forced(3).unwrap_err(), &["FARWRITE_GID_INDEX=3", "2 (10.", "7 (10.", "RoCE v2"]);
    Pair::of(forced(2)?, forced(2)?)?.exchange(100)?;
    assert_eq!(card.counts().last_address.0, Some(2));
    Ok(())
}

#[test]
fn infiniband_connects_by_lid_with_the_full_members_key() -> Result<()> {
    let [near, far] = [0x7fff, 0].map(|first| nic("mlx5-ib", |profile| profile.pkeys = vec![first, 0x8012, 0x8013]));
    Pair::new(&near, &far)?.exchange(5000)?;
    assert_eq!([near.counts().last_address, far.counts().last_address], [(None, 1); 2]);

    let forced = |card, pkey| node(&[card], |config| config.pkey = Some(pkey));
    Pair::of(forced(&near, 0x13)?, forced(&far, 0x8013)?)?.exchange(100)?;
    assert_eq!(far.counts().last_address, (None, 2));
    assert_mentions(&forced(&near, 0x14).unwrap_err(), &["FARWRITE_PKEY=0x14", "0x8012, 0x8013"]);
    Ok(())
}

#[test]
fn infiniband_has_a_grh_across_subnets_and_where_a_port_wants_one() -> Result<()> {
    for far in [nic("mlx5-ib", |profile| profile.subnet = 1), nic("mlx5-ib", |profile| profile.needs_grh = true)] {
        let near = nic("mlx5-ib", |_| ());
        Pair::new(&near, &far)?.exchange(100)?;
        assert_eq!(near.counts().last_address.0, Some(0));
    }
    Ok(())
}

#[test]
fn across_subnets_infiniband_goes_by_the_floating_lid_in_gid_1() -> Result<()> {
    let card = |subnet| {
        nic("mlx5-ib", |profile| {
            profile.subnet = subnet;
            profile.gids.push(SimGid::v1(1, Floating));
        })
    };
    for (subnet, gid) in [(2, Some(1)), (1, None)] {
        let near = card(1);
        Pair::new(&near, &card(subnet))?.exchange(100)?;
        assert_eq!(near.counts().last_address.0, gid);
    }
    Ok(())
}

#[test]
fn the_ends_agree_on_a_partition_or_the_error_names_both_tables() -> Result<()> {
    let card = |pkeys: &[u16]| nic("mlx5-ib", |profile| profile.pkeys = pkeys.into());
    for (ours, theirs, indices) in
        [([0xffff, 0x8012], [0x7fff, 0x8012], [1, 1]), ([0x8013, 0xffff], [0x7fff, 0x8012], [1, 0])]
    {
        let (near, far) = (card(&ours), card(&theirs));
        Pair::new(&near, &far)?.exchange(100)?;
        assert_eq!([near.counts().last_address.1, far.counts().last_address.1], indices);
    }
    let error = Pair::new(&card(&[0x7fff, 0x8011]), &card(&[0x7fff, 0x8012])).err().unwrap();
    assert_mentions(&error, &["partition keys 0x8011, 0x7fff", "has 0x8012, 0x7fff"]);
    Ok(())
}

#[test]
fn the_gids_of_other_namespaces_are_left_out_however_many_come_first() -> Result<()> {
    let others: Vec<_> = (0..40).map(|index| SimGid::v2(index, Foreign)).collect();
    let pod = roce(&[&others[..], &[SimGid::v2(40, V4)]].concat());
    Pair::new(&pod, &pod)?.exchange(100)?;
    assert_eq!(pod.counts().last_address.0, Some(40));
    assert_mentions(&node(&[&roce(&others)], |_| ()).unwrap_err(), &["no GID in this network namespace"]);
    Ok(())
}

#[test]
fn an_address_that_has_moved_to_another_index_is_found_again_at_both_ends() -> Result<()> {
    let cards = [(); 2].map(|()| roce(&[SimGid::v2(1, V4)]));
    let pair = Pair::new(&cards[0], &cards[1])?;
    cards.iter().for_each(|card| card.set_gids(&[SimGid::v2(0, V6), SimGid::v2(2, V4)]));
    // Each node hears of the change on its own thread, before it serves a later call.
    pair.to_far.names().and(pair.to_near.names()).and(pair.to_far.names())?;
    pair.exchange(100)?;
    assert_eq!(cards.map(|card| card.counts().last_address.0), [Some(2); 2]);
    Ok(())
}

#[test]
fn unequal_mtus_carry_a_mebibyte_each_way() -> Result<()> {
    Pair::new(&nic("mlx5-roce", |profile| profile.mtu = 4096), &nic("irdma", |profile| profile.mtu = 1024))?
        .exchange(1 << 20)
}

#[test]
fn a_device_that_is_down_or_has_no_path_is_passed_over() -> Result<()> {
    let (down, astray) =
        (nic("mlx5-ib", |profile| profile.active = false), nic("mlx5-ib", |profile| profile.network = 1));
    let (good, far) = (nic("mlx5-ib", |_| ()), nic("mlx5-ib", |_| ()));
    let pair = Pair::of(node(&[&down, &astray, &good], |_| ())?, node(&[&far], |_| ())?)?;
    assert_eq!(pair.to_far.devices(), Some((format!("{}:1", good.name()), format!("{}:1", far.name()))));
    assert_mentions(&node(&[&down], |_| ()).unwrap_err(), &[&down.name(), "the port is down"]);
    pair.exchange(100)
}

#[test]
fn ranks_spread_over_the_devices_by_local_rank() -> Result<()> {
    let cards = [(); 2].map(|()| nic("mlx5-roce", |_| ()));
    for rank in 0..3 {
        let node = node(&[&cards[0], &cards[1]], |config| config.local_rank = Some(rank))?;
        assert_eq!(node.connect(node.address())?.devices().unwrap().0, format!("{}:1", cards[rank % 2].name()));
    }
    Ok(())
}

#[test]
fn infiniband_and_roce_are_told_that_they_cannot_meet() {
    let error = Pair::new(&nic("mlx5-ib", |_| ()), &nic("mlx5-roce", |_| ())).err().unwrap();
    assert_mentions(&error, &["share no link layer"]);
}

#[test]
fn a_busy_fabric_is_tried_again_but_not_for_ever() -> Result<()> {
    let busy = |tries| nic("mlx5-roce", |profile| profile.busy_tries = tries);
    Pair::new(&busy(3), &busy(1))?.exchange(100)?;
    assert_mentions(&Pair::new(&busy(u32::MAX), &busy(0)).err().unwrap(), &["no RDMA path works", "timed out"]);
    Ok(())
}
