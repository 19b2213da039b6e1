//! Every instruction set that this CPU supports, and emulated bf16, against references.

mod graphs;

use super::activation::activate;
use super::isa::with_simd;
use super::simd::Simd;
use super::{Isa, elementwise};
use crate::config::NEWTON_SCHULZ;
use crate::graph::Activation;
use crate::model::conformance::{compute_relative_error, to_f64_tensor, to_values};
use crate::reference;

fn select_by_precision<T>(isa: Isa, for_f32: T, for_bf16: T) -> T {
    if isa.value_bytes() == 4 { for_f32 } else { for_bf16 }
}

#[test]
fn activations_and_derivatives_are_accurate_over_a_wide_range() {
    fn evaluate<S: Simd>(s: S, function: Activation, x: f32) -> [f32; 2] {
        <[_; 2]>::from(activate(s, function, s.splat(x))).map(|vector| bytemuck::cast_slice(&[vector])[0])
    }
    let inputs: Vec<_> = (-200..200).map(|step| (step as f32 + 0.5).powi(3) * 1e-5).collect();
    for function in [Activation::Relu, Activation::Silu, Activation::Gelu] {
        let x = to_f64_tensor(inputs.clone(), [inputs.len()]).autodiff().require_grad();
        let y = reference::activate(function, x.clone());
        let expected = [to_values(y.clone()), to_values(x.grad(&y.sum().backward()).unwrap())];
        for isa in Isa::supported() {
            for (index, &x) in inputs.iter().enumerate() {
                let tolerance = select_by_precision(isa, 1e-6, 2e-4) * x.abs().max(1.0);
                for (actual, expected) in with_simd!(isa, |s| evaluate(s, function, x)).into_iter().zip(&expected) {
                    assert!((actual - expected[index]).abs() < tolerance, "{}: {function:?} at {x}", isa.name());
                }
            }
        }
    }
}

#[test]
fn newton_schulz_matches_the_plain_iteration() {
    let multiply = |rows: usize, columns: usize, depth: usize, term: &dyn Fn(usize, usize, usize) -> f64| -> Vec<f64> {
        (0..rows * columns).map(|index| (0..depth).map(|k| term(index / columns, index % columns, k)).sum()).collect()
    };
    let ([a, b, c], mut rng) = (NEWTON_SCHULZ.map(f64::from), fastrand::Rng::with_seed(1));
    for (rows, n) in [(9, 1), (27, 40), (191, 17), (193, 64), (621, 67), (216, 195)] {
        let matrix = elementwise::rescale(&Vec::from_iter((0..rows * n).map(|_| rng.f32() - 0.5)), 1.0);
        let mut x: Vec<f64> = matrix.iter().map(|&value| value.into()).collect();
        for _ in 0..3 {
            let gram = multiply(n, n, rows, &|i, j, k| x[k * n + i] * x[k * n + j]);
            let squared = multiply(n, n, n, &|i, j, k| gram[i * n + k] * gram[k * n + j]);
            x = multiply(rows, n, n, &|i, j, k| {
                x[i * n + k] * (a * f64::from(j == k) + b * gram[k * n + j] + c * squared[k * n + j])
            });
        }
        let expected: Vec<_> = x.into_iter().map(|value| value as f32).collect();
        for isa in Isa::supported() {
            let error = compute_relative_error(&isa.orthogonalise(&matrix, n, 3), &expected, 0.0);
            assert!(error < select_by_precision(isa, 1e-4, 0.05), "{} on {rows}x{n}: {error}", isa.name());
        }
    }
}
