//! Whole graphs against the reference executor.

use super::super::algorithm::ConvShape;
use super::super::isa::with_simd;
use super::super::planes::PlaneIndex;
use super::super::pool::{ArgmaxMask, unpool_plane};
use super::super::simd::Simd;
use super::super::simd::portable::Portable;
use super::super::winograd::TileShape;
use super::super::winograd_conv::choose_grid;
use super::super::{Fusion, Isa, NetworkInputs, Workspace};
use crate::backend::{Cpu, Engine};
use crate::graph::*;
use crate::model::conformance::*;
use crate::models::Architecture;
use crate::reference;
use burn::tensor::Tensor;
use std::sync::Arc;

/// F(8x8) amplifies the 1e-7 of its f32 roundings 110 times, to 1e-5 a layer. Errors of successive layers add in
/// quadrature, so this allows for nine with a margin of 1.5. Batch norm's cancellations amplify those of gradients.
const F32: Tolerances = Tolerances { values: 5e-5, gradients: 3e-4 };
/// One F(4x4) convolution with bf16 operands has a relative error of 0.011.
const BF16_LAYER_TOLERANCE: f64 = 0.025;
/// Errors of successive layers add in quadrature, so these allow for nine convolutions with a margin of 1.5.
const BF16: Tolerances = Tolerances { values: 0.05, gradients: 0.05 };
/// Below every value in a pool window.
const POOL_LOSER: f32 = -1e4;

fn create_engine(isa: Isa) -> Engine {
    Engine::Cpu(Arc::new(Cpu::with(isa)))
}

fn build_model(name: &str, widths: &[usize], depth: usize, activation: Activation) -> Graph {
    let (name, widths) = (name.into(), widths.into());
    Architecture { name, widths, depth, residual: depth > 2, activation, imagenet_stem: true, layers: Vec::new() }
        .build_graph(3)
}

/// A chain of convolutions, each with a batch norm and SiLU. A layer is its output channels, window and fused pool.
fn build_chain(layers: &[(usize, Window, bool)]) -> Graph {
    let (mut net, mut x) = (GraphBuilder::default(), TensorId::INPUT);
    for (index, &(out_channels, window, fused_max_pool)) in layers.iter().enumerate() {
        let shape = [net.get_channels(x), window.kernel_size, window.kernel_size, out_channels];
        let weight = net.add_param(format!("conv{index}"), &shape, Init::Uniform(0.2), ParamRole::ConvWeight);
        x = net.add_node(Op::Conv2d(Conv2d { input: x, weight, window, fused_max_pool }));
        x = net.batch_norm(&format!("bn{index}"), x).activate(Activation::Silu);
    }
    net.finish_with_linear("fc", x, 3)
}

/// A stored map as `[batch, channels, size, size]`. With `argmax`, `size` is that before the pool,
/// and each pixel that the pool did not select is [`POOL_LOSER`].
fn read_map<S: Simd>(
    s: S,
    case: &TestCase,
    workspace: &Workspace,
    tensor: TensorId,
    size: usize,
    is_pooled: bool,
) -> Option<Vec<f32>> {
    let buffer_index = Fusion::new(&case.graph, true).buffer_indices[tensor.0]?;
    let shape = case.graph.infer_shapes(case.shape[3])[tensor.0];
    let mut values = Vec::new();
    for (image, channel) in
        (0..case.shape[0]).flat_map(|image| (0..shape.channels).map(move |channel| (image, channel)))
    {
        let index = PlaneIndex { image, vector: channel / S::LANES };
        let stored = index.slice::<S, S::Stored>(workspace.maps[buffer_index].view(), shape);
        let argmax =
            is_pooled.then(|| index.slice::<S, ArgmaxMask>(workspace.argmax_masks[buffer_index].view(), shape));
        let [mut plane, mut is_selected] = [(); 2].map(|()| vec![s.zero(); size * size]);
        unpool_plane(s, (&mut plane, size), shape.spatial_size, argmax, |pixel| s.widen(stored[pixel]));
        unpool_plane(s, (&mut is_selected, size), shape.spatial_size, argmax, |_| s.splat(1.0));
        let get_lane = |vector: S::Vector| bytemuck::cast_slice::<_, f32>(&[vector])[channel % S::LANES];
        let pixels = plane.into_iter().zip(is_selected);
        values.extend(
            pixels.map(|(value, is_selected)| if get_lane(is_selected) == 1.0 { get_lane(value) } else { POOL_LOSER }),
        );
    }
    Some(values)
}

/// In bf16, rounding flips a few ReLU signs and pool maxima, and each flip redirects a whole gradient.
/// So each stored map is checked against the reference's, and then replaces its values. The reference
/// thus has the kernels' rounding and argmax, and only continuous errors remain.
fn run_reference_on_stored_maps(case: &TestCase, cpu: &Cpu) -> Outputs {
    let workspace = cpu.take_workspace();
    case.run_reference(&|tensor, map: Tensor<4>| {
        let is_pooled = matches!(case.graph.get_producer(tensor), Some(Op::Conv2d(conv)) if conv.fused_max_pool);
        let Some(stored) = with_simd!(cpu.isa, |s| read_map(s, case, &workspace, tensor, map.dims()[3], is_pooled))
        else {
            return map;
        };
        let stored = to_f64_tensor(stored, map.dims()).autodiff();
        let [actual, expected] = [stored.clone(), map.clone()]
            .map(|map| to_values(if is_pooled { reference::max_pool(map, Window::FUSED_MAX_POOL) } else { map }));
        let error = compute_relative_error(&actual, &expected, 0.0);
        assert!(error < BF16_LAYER_TOLERANCE, "{tensor:?} has error {error:.1e} in {:?}", case.graph);
        stored + (map.clone() - map.detach())
    })
}

fn assert_matches_reference(case: &TestCase) {
    let exact = case.run_reference(&|_, map| map);
    for isa in Isa::supported() {
        let engine = create_engine(isa);
        let actual = case.run(&engine);
        match isa.value_bytes() {
            4 => case.assert_close(&engine, &actual, &exact, F32),
            _ => {
                case.assert_close(&engine, &actual, &run_reference_on_stored_maps(case, engine.as_cpu().unwrap()), BF16)
            }
        }
    }
}

#[test]
fn random_graphs_match_the_reference() {
    (0..45).for_each(|seed| assert_matches_reference(&TestCase::generate(seed, false)));
}

#[test]
fn one_workspace_serves_different_graphs() {
    assert_random_graphs_match_reference(
        &create_engine(Isa::supported()[0]),
        100..115,
        true,
        super::select_by_precision(Isa::supported()[0], F32, Tolerances { gradients: 0.1, ..BF16 }),
    );
}

#[test]
fn every_winograd_tile_and_overhang_matches_the_reference() {
    let (batch_size, mut covered) = (12, Vec::new());
    for size in 2..=17 {
        let layers = [
            (4, Window::padded(3, 1), false),
            (5, Window::padded(3, 1), size < 10),
            (3, Window::padded(3, 2), size > 13),
        ];
        let case = TestCase::new(build_chain(&layers), batch_size, size, 0);
        assert_matches_reference(&case);
        let shapes = case.graph.infer_shapes(size);
        for (output, op) in case.graph.list_nodes() {
            let Op::Conv2d(conv) = op else { continue };
            let shape = ConvShape::new(conv, [shapes[conv.input.0], shapes[output.0]], batch_size);
            let grid = choose_grid::<Portable>(shape).unwrap();
            covered.push((grid.tile, grid.tiles_per_side * grid.tile.output_size - shape.unpooled_size()));
        }
    }
    for tile in TileShape::ALL {
        assert!(covered.contains(&(tile, 0)) && covered.contains(&(tile, 1)), "{tile:?} is not in {covered:?}");
    }
    assert!(covered.contains(&(TileShape::new(8, 1), 2)));
}

#[test]
fn widths_around_a_vector_a_panel_and_a_channel_block_match_the_reference() {
    for width in [1, 15, 16, 33, 49, 63, 64, 65, 130] {
        let layers = [
            (width, Window::padded(3, 1), true),
            (3, Window::padded(3, 1), false),
            (width, Window::padded(2, 1), false),
            (3, Window::padded(3, 2), false),
        ];
        assert_matches_reference(&TestCase::new(build_chain(&layers), 2, 4, 0));
    }
    let layers =
        [(67, Window::padded(1, 2), false), (70, Window::padded(3, 1), false), (66, Window::padded(1, 1), false)];
    assert_matches_reference(&TestCase::new(build_chain(&layers), 2, 4, 0));
}

#[test]
fn single_images_and_uneven_jobs_match_the_reference() {
    for batch_size in [1, 2, 3, 101] {
        let layers = [(4, Window::padded(3, 1), false), (5, Window::padded(3, 2), false)];
        assert_matches_reference(&TestCase::new(build_chain(&layers), batch_size, 7, 0));
    }
}

#[test]
fn airbench_with_residual_blocks_matches_the_reference() {
    let mut case = TestCase::new(build_model("airbench", &[5, 9], 3, Activation::Silu), 4, 10, 0);
    assert_matches_reference(&case);
    // As in training, where the stem's gradient is only summed.
    (case.mask.input, case.mask.params[0]) = (false, false);
    assert_matches_reference(&case);
}

#[test]
fn batch_norm_backward_is_exact_for_a_channel_of_low_variance() {
    let mut case = TestCase::new(build_chain(&[(4, Window::padded(3, 1), false)]), 4, 5, 0);
    case.images.iter_mut().for_each(|value| *value *= 1e-3);
    assert_matches_reference(&case);
}

#[test]
fn large_stem_kernels_and_other_paddings_match_the_reference() {
    let create_window = |kernel_size, stride, padding| Window { kernel_size, stride, padding };
    // The first stem has more outputs than a GEMM takes rows at a time.
    for (stem, is_pooled, size) in
        [(create_window(7, 2, 3), false, 29), (create_window(4, 1, 0), true, 16), (create_window(9, 1, 4), false, 6)]
    {
        let layers = [(9, stem, is_pooled), (4, create_window(3, 1, 0), false), (3, create_window(3, 2, 2), false)];
        let mut case = TestCase::new(build_chain(&layers), 3, size, 0);
        case.mask.input = false;
        assert_matches_reference(&case);
    }
}

/// Runs the kernels alone on `copy_count` copies of a batch. Returns the features of inference and of training, and the gradient.
fn run_repeated_batch(isa: Isa, case: &TestCase, copy_count: usize) -> [Vec<f32>; 3] {
    let (engine, graph, mut workspace) = (create_engine(isa), &*case.graph, Workspace::default());
    let network = case.load_network(&engine);
    let [params, statistics] = [network.params, network.running_statistics].map(|tensor| engine.read(tensor).unwrap());
    let images = case.images.repeat(copy_count);
    let inputs =
        NetworkInputs { graph, images: &images, size: case.shape[3], params: &params, frozen_statistics: &statistics };
    let [inference, training] =
        [Some(&statistics[..]), None].map(|statistics| isa.forward(&inputs, statistics, &mut workspace));
    let mut gradient = vec![0.0; params.len()];
    let grad_features = case.images[..training.len() / copy_count].repeat(copy_count);
    isa.backward(&inputs, &grad_features, &case.mask, &mut gradient, &mut workspace);
    [inference, training, gradient.iter().map(|sum| sum / copy_count as f32).collect()]
}

/// The reference is too slow for batches of several cooperative jobs, or of several chunks of inference.
#[test]
fn copies_of_a_batch_give_the_results_of_that_batch() {
    let isa = Isa::supported()[0];
    let tolerance = super::select_by_precision(isa, F32, BF16).gradients;
    for (kernel_size, size, copy_count) in [(3, 7, 67), (3, 16, 19), (1, 32, 90)] {
        let layers = [
            (128, Window::padded(1, 1), false),
            (130, Window::padded(kernel_size, 1), false),
            (8, Window::padded(1, 1), false),
        ];
        let case = TestCase::new(build_chain(&layers), 3, size, 0);
        let [expected, actual] = [1, copy_count].map(|count| run_repeated_batch(isa, &case, count));
        assert_eq!(actual[0], expected[0].repeat(copy_count));
        assert!(compute_relative_error(&actual[1], &expected[1].repeat(copy_count), 0.0) < tolerance, "size {size}");
        assert!(compute_relative_error(&actual[2], &expected[2], 0.0) < tolerance, "size {size}");
    }
}

#[test]
fn results_do_not_depend_on_the_thread_count() {
    for (name, batch_size, size) in [("airbench", 100, 14), ("wrn-10-1", 21, 12), ("resnet20", 21, 8)] {
        let case = TestCase::new(build_model(name, &[20, 70], 2, Activation::Silu), batch_size, size, 0);
        for isa in Isa::supported() {
            let run_with_threads = |thread_count| {
                rayon::ThreadPoolBuilder::new().num_threads(thread_count).build().unwrap().install(|| {
                    let outputs = case.run(&create_engine(isa));
                    let matrix = super::elementwise::rescale(&outputs.grad_params[..14_000], 1.0);
                    (outputs, isa.orthogonalise(&matrix, 20, 3))
                })
            };
            let expected = run_with_threads(1);
            assert!(run_with_threads(3) == expected && run_with_threads(16) == expected, "{name} with {}", isa.name());
        }
    }
}

#[test]
fn inference_on_an_image_ignores_the_rest_of_the_batch() {
    for name in ["airbench", "resnet20"] {
        let case = TestCase::new(build_model(name, &[20], 2, Activation::Silu), 9, 12, 0);
        for engine in Isa::supported().into_iter().map(create_engine) {
            let infer_last = |count: usize| {
                let images = engine.create_tensor(case.images[(9 - count) * 3 * 12 * 12..].into(), [count, 3, 12, 12]);
                engine.read(case.load_network(&engine).infer(&engine, images)).unwrap().split_off(3 * (count - 1))
            };
            assert_eq!(infer_last(1), infer_last(9), "{name} with {}", engine.describe_kernels());
        }
    }
}

#[test]
fn airbench_stores_only_convolution_outputs_and_inference_reuses_buffers() {
    let count_buffers =
        |graph: &Graph, keep_all| Fusion::new(graph, keep_all).buffer_indices.into_iter().flatten().max().unwrap() + 1;
    assert_eq!(count_buffers(&build_model("airbench", &[8, 8, 8], 3, Activation::Silu), true), 9);
    assert!(count_buffers(&build_model("resnet110", &[], 0, Activation::Relu), false) <= 4);
}
