use super::*;

fn first_device(library: &'static Library) -> Arc<dyn Device> {
    open_with(library, &|_| true, "").unwrap().remove(0).1.unwrap()
}

#[test]
#[ignore = "needs an RDMA device"]
fn a_libibverbs_without_the_newer_functions_finds_the_same_gids_and_registers() {
    let current = Library::get().unwrap();
    assert!(current.ibv_reg_mr_iova2.is_some() && current._ibv_query_gid_ex.is_some());
    assert!(current.ibv_is_fork_initialized.is_some());
    let old = Library { ibv_reg_mr_iova2: None, _ibv_query_gid_ex: None, ..current.clone() };
    let device = first_device(Box::leak(Box::new(old)));

    let gids = device.port(1).unwrap().gids;
    assert!(gids.iter().any(|gid| gid.roce_v2));
    assert_eq!(gids, first_device(current).port(1).unwrap().gids);

    let mut memory = [0u8; 64];
    let access = IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_RELAXED_ORDERING;
    // SAFETY: the registration ends before the memory does.
    unsafe {
        let keys = device.register(memory.as_mut_ptr().expose_provenance(), memory.len(), access).unwrap();
        assert_eq!((*raw::<ibv_mr>(keys.handle)).length, memory.len());
        device.destroy(Object::Memory(keys.handle)).unwrap();
    }
}
