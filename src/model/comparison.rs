//! The error measure of the GPU self-test and of the tests.

/// The root mean square of the error, over that of `expected` or over `min_rms` if that is larger.
pub fn compute_relative_error(actual: &[f32], expected: &[f32], min_rms: f64) -> f64 {
    assert_eq!(actual.len(), expected.len());
    let errors = actual.iter().zip(expected).map(|(actual, expected)| actual - expected);
    compute_rms(errors) / compute_rms(expected.iter().copied()).max(min_rms).max(f64::MIN_POSITIVE)
}

pub(super) fn compute_rms(values: impl ExactSizeIterator<Item = f32>) -> f64 {
    let count = values.len() as f64;
    (values.map(|value| f64::from(value).powi(2)).sum::<f64>() / count).sqrt()
}
