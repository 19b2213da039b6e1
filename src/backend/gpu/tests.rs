//! The bounds checker itself. `device::tests` runs the shaders under it.

use super::buffers::{bind, count_cubes, get_cube_dim};
use super::kernels::bounds::BoundsCheck;
use super::{Gpu, list_adapters};
use cubecl::prelude::*;

const LEN: usize = 8;

/// Accesses one index of each kind of memory. The values that it reads are never used.
#[cube(launch)]
fn access_memory(input: &[f32], output: &mut [f32], indices: Sequence<usize>, bounds: &mut BoundsCheck) {
    let shared = Shared::<[f32]>::new_slice(LEN);
    let local = Array::<f32>::new(LEN);
    let _input_value = input[*indices.index(0usize)];
    let _shared_value = shared[*indices.index(1usize)];
    let _local_value = local[*indices.index(2usize)];
    output[*indices.index(3usize)] = 1f32;
    bounds.instrument_kernel();
}

#[test]
#[ignore = "needs a graphics adapter"]
fn an_index_one_past_the_end_is_reported_in_every_kind_of_memory() {
    let shared_gpu = Gpu::open(list_adapters().first().expect("no graphics adapter")).unwrap();
    for overrun in [None, Some(0), Some(1), Some(2), Some(3)] {
        // A flag of its own, since other tests share the device.
        let gpu = Gpu { bounds_violation: Some(shared_gpu.upload(&[0u32])), ..shared_gpu.clone() };
        let [input, output] = [(); 2].map(|()| gpu.upload(&[0f32; LEN]));
        let mut indices = SequenceArg::new();
        (0..4).for_each(|access| indices.push(if overrun == Some(access) { LEN } else { LEN - 1 }));
        let bounds = gpu.bind_bounds_check();
        access_memory::launch(
            &gpu.client,
            count_cubes(1),
            get_cube_dim(),
            bind(&input),
            bind(&output),
            indices,
            bounds,
        );
        let result = gpu.start_read(vec![gpu.wrap_tensor(output, [LEN])])();
        assert_eq!(
            result.is_err_and(|error| error.to_string().contains("out-of-range")),
            overrun.is_some(),
            "{overrun:?}"
        );
    }
}

#[test]
fn every_kernel_is_instrumented() {
    let sources = walkdir::WalkDir::new(concat!(env!("CARGO_MANIFEST_DIR"), "/src/backend/gpu/kernels"));
    let mut kernel_count = 0;
    for path in sources.into_iter().map(|entry| entry.unwrap().into_path()).filter(|path| path.is_file()) {
        for kernel in std::fs::read_to_string(&path).unwrap().split("#[cube(launch").skip(1) {
            let body = kernel.split("\n}\n").next().unwrap();
            assert!(body.ends_with("bounds.instrument_kernel();"), "{}: {body}", path.display());
            kernel_count += 1;
        }
    }
    assert!(kernel_count > 20);
}
