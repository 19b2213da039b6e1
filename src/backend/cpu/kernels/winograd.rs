//! The transforms of Winograd's F(m x m, 3x3), and their adjoints for the backward pass.
//!
//! An input tile and a kernel are each evaluated at the same grid of points, numbered by the *Winograd
//! index*. There the convolution is one product for each index, and the products interpolate to m x m
//! outputs. Along an axis the points are 0, m/2 pairs of opposite numbers, and infinity.
//!
//! With a stride of 2, the even inputs meet the two outer taps, which needs no point at infinity. The
//! odd inputs meet only the middle tap, and follow those points untransformed.

use super::simd::Simd;
use std::mem::MaybeUninit;

const MAX_PAIRS: usize = 4;
const MAX_POINTS: usize = 2 * MAX_PAIRS + 2;
pub const MAX_TILE_AREA: usize = MAX_POINTS * MAX_POINTS;

/// One row or column of a tile. The compiler drops the vectors that a smaller tile leaves unused.
type Line<S> = [<S as Simd>::Vector; MAX_POINTS];

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct TileShape {
    /// Outputs along a side.
    pub output_size: usize,
    pub stride: usize,
}

impl TileShape {
    pub const ALL: [Self; 5] = [Self::new(4, 1), Self::new(6, 1), Self::new(8, 1), Self::new(2, 2), Self::new(4, 2)];

    pub const fn new(output_size: usize, stride: usize) -> Self {
        Self { output_size, stride }
    }

    /// Inputs, and evaluation points, along a side.
    #[inline(always)]
    pub const fn input_size(self) -> usize {
        (self.output_size - 1) * self.stride + 3
    }

    /// Tiles of 4, 6 and 8 outputs amplify rounding errors about 5, 21 and 110 times. bf16 allows only the first.
    pub fn is_accurate<S: Simd>(self) -> bool {
        S::PACK == 1 || self.output_size <= 4
    }
}

/// Evaluates `$body` with the constants `$m` and `$stride` set to the fields of `$tile`, one of [`TileShape::ALL`].
macro_rules! with_tile_constants {
    ($simd:ty, $tile:expr, |$m:ident, $stride:ident| $body:expr) => {
        with_tile_constants!($simd, $tile, $m, $stride, $body, (4, 1), (6, 1), (8, 1), (2, 2), (4, 2))
    };
    ($simd:ty, $tile:expr, $m:ident, $stride:ident, $body:expr, $(($m_value:literal, $stride_value:literal)),*) => {
        match $tile {
            $(tile @ TileShape { output_size: $m_value, stride: $stride_value } if tile.is_accurate::<$simd>() => {
                const $m: usize = $m_value;
                const $stride: usize = $stride_value;
                $body
            })*
            tile => unreachable!("no kernel is compiled for {tile:?}"),
        }
    };
}
pub(super) use with_tile_constants;

/// The constants for a set of points. `Q(z)` is the product of `z - a * a` over its pairs `+-a`.
struct Points {
    /// `a` to the power of each index, by pair.
    powers: [[f32; MAX_POINTS]; MAX_PAIRS],
    /// The coefficients of `Q`, lowest power first.
    product: [f32; MAX_PAIRS + 1],
    /// By pair: the coefficients of `Q(z) / (z - a * a)`, and Lagrange's weight.
    quotients: [[f32; MAX_PAIRS + 1]; MAX_PAIRS],
    weights: [f32; MAX_PAIRS],
}

impl Points {
    /// The points that minimise the amplification of independent rounding errors for `output_size` outputs.
    const fn new(output_size: usize) -> Self {
        use std::f64::consts::{FRAC_1_SQRT_2, SQRT_2};
        let pairs: &[f64] = match output_size {
            2 => &[1.0],
            4 => &[FRAC_1_SQRT_2, SQRT_2],
            6 => &[0.5, 1.0, 2.0],
            _ => &[0.42, 0.81, 1.0 / 0.81, 1.0 / 0.42],
        };
        let mut points = Self {
            powers: [[0.0; MAX_POINTS]; MAX_PAIRS],
            product: expand_product(pairs, MAX_PAIRS),
            quotients: [[0.0; MAX_PAIRS + 1]; MAX_PAIRS],
            weights: [0.0; MAX_PAIRS],
        };
        let mut pair = 0;
        while pair < pairs.len() {
            let (a, mut power, mut denominator, mut index) = (pairs[pair], 1.0, 2.0, 0);
            while index < MAX_POINTS {
                points.powers[pair][index] = power as f32;
                power *= a;
                if index < pairs.len() {
                    denominator *= a * a - if index == pair { 0.0 } else { pairs[index] * pairs[index] };
                }
                index += 1;
            }
            points.quotients[pair] = expand_product(pairs, pair);
            points.weights[pair] = (1.0 / denominator) as f32;
            pair += 1;
        }
        points
    }
}

/// The coefficients of the product of `z - a * a` over `pairs`, without the pair at `excluded_index`.
const fn expand_product(pairs: &[f64], excluded_index: usize) -> [f32; MAX_PAIRS + 1] {
    let (mut exact, mut rounded, mut pair) = ([0.0; MAX_PAIRS + 1], [0.0; MAX_PAIRS + 1], 0);
    (exact[0], rounded[0]) = (1.0, 1.0);
    while pair < pairs.len() {
        let mut power = MAX_PAIRS + 1;
        while pair != excluded_index && power > 0 {
            power -= 1;
            exact[power] = if power > 0 { exact[power - 1] } else { 0.0 } - pairs[pair] * pairs[pair] * exact[power];
            rounded[power] = exact[power] as f32;
        }
        pair += 1;
    }
    rounded
}

/// A linear combination with constant factors. Once inlined, it has no multiplication by 1 and no addition to 0.
#[derive(Clone, Copy)]
struct Sum<S: Simd>(S, S::Vector, bool);

impl<S: Simd> Sum<S> {
    #[inline(always)]
    fn new(s: S) -> Self {
        Self(s, s.zero(), true)
    }

    #[inline(always)]
    fn add(self, factor: f32, value: S::Vector) -> Self {
        let Self(s, total, is_empty) = self;
        let total = match is_empty {
            true if factor == 1.0 => value,
            true => s.scale(factor, value),
            false if factor == 1.0 => s.add(total, value),
            false if factor == -1.0 => s.sub(total, value),
            false => s.scale_add(factor, value, total),
        };
        Self(s, total, false)
    }

    #[inline(always)]
    fn total(self) -> S::Vector {
        self.1
    }
}

/// Writes `even + a * odd` and `even - a * odd`, a polynomial's values at one pair of points.
#[inline(always)]
fn evaluate_pair<S: Simd>(values: &mut Line<S>, pair: usize, even: Sum<S>, a: f32, odd: S::Vector) {
    (values[2 * pair + 1], values[2 * pair + 2]) = (even.add(a, odd).total(), even.add(-a, odd).total());
}

/// The sum of the values at one pair of points if `power` is even, and otherwise their difference.
#[inline(always)]
fn combine_pair<S: Simd>(s: S, values: &Line<S>, pair: usize, power: usize) -> S::Vector {
    let (positive, negative) = (values[2 * pair + 1], values[2 * pair + 2]);
    if power.is_multiple_of(2) { s.add(positive, negative) } else { s.sub(positive, negative) }
}

/// What a line holds on the side of a transform that is not the evaluation points.
#[derive(Clone, Copy, PartialEq)]
pub enum Domain {
    Inputs,
    Outputs,
    Taps,
}

/// A linear map between a [`Domain`] and the evaluation points, for tiles of `M` outputs.
pub trait Transform {
    const DOMAIN: Domain;
    /// Whether the map ends at the evaluation points.
    const EVALUATES: bool;

    fn apply_dense<S: Simd, const M: usize>(s: S, line: Line<S>) -> Line<S>;

    /// For a stride of 2.
    fn apply_strided<S: Simd, const M: usize>(s: S, line: Line<S>) -> Line<S>;

    /// Applies the map along both axes. `read` and `write` take a row and a column.
    #[inline(always)]
    fn apply_2d<S: Simd, const M: usize, const STRIDE: usize>(
        s: S,
        read: impl Fn(usize, usize) -> S::Vector,
        mut write: impl FnMut(usize, usize, S::Vector),
    ) {
        let point_count = TileShape::new(M, STRIDE).input_size();
        let domain_len = match Self::DOMAIN {
            Domain::Inputs => point_count,
            Domain::Outputs => M,
            Domain::Taps => 3,
        };
        let (input_len, output_len) =
            if Self::EVALUATES { (domain_len, point_count) } else { (point_count, domain_len) };
        // Unrolled by macro, since the compiler would leave the lines in memory.
        macro_rules! unroll {
            ($index:ident < $count:expr => $body:block) => {
                unroll!($index, $count, $body, 0 1 2 3 4 5 6 7 8 9)
            };
            ($index:ident, $count:expr, $body:block, $($value:literal)*) => {$(
                let $index: usize = $value;
                if $index < $count $body
            )*};
        }
        let mut intermediate = [[MaybeUninit::<S::Vector>::uninit(); MAX_POINTS]; MAX_POINTS];
        let mut line = [s.zero(); MAX_POINTS];
        for row in 0..input_len {
            unroll!(column < input_len => { line[column] = read(row, column); });
            let line =
                if STRIDE == 1 { Self::apply_dense::<S, M>(s, line) } else { Self::apply_strided::<S, M>(s, line) };
            unroll!(column < output_len => { intermediate[column][row].write(line[column]); });
        }
        for column in 0..output_len {
            // SAFETY: the loop above wrote each `column < output_len` of each `row < input_len`.
            unroll!(row < input_len => { line[row] = unsafe { intermediate[column][row].assume_init() }; });
            let line =
                if STRIDE == 1 { Self::apply_dense::<S, M>(s, line) } else { Self::apply_strided::<S, M>(s, line) };
            unroll!(row < output_len => { write(row, column, line[row]); });
        }
    }
}

/// `B^T`: inputs to evaluation points.
pub struct InputTransform;
/// `A^T`: evaluation points to outputs.
pub struct OutputTransform;
/// `G`: weights to evaluation points.
pub struct WeightTransform;
pub struct InputAdjoint;
pub struct OutputAdjoint;
pub struct WeightAdjoint;

/// The `M + 1` evaluation points of a strided tile's even inputs, with zero at infinity.
#[inline(always)]
fn select_even_points<S: Simd, const M: usize>(s: S, mut points: Line<S>) -> Line<S> {
    points[M + 1] = s.zero();
    points
}

impl Transform for InputTransform {
    const DOMAIN: Domain = Domain::Inputs;
    const EVALUATES: bool = true;

    #[inline(always)]
    fn apply_dense<S: Simd, const M: usize>(s: S, inputs: Line<S>) -> Line<S> {
        let (Points { powers, product, quotients, .. }, mut points) = (&const { Points::new(M) }, inputs);
        let (mut at_zero, mut at_infinity) = (Sum::new(s), Sum::new(s));
        for power in (0..M / 2 + 1).rev() {
            at_zero = at_zero.add(product[power], inputs[2 * power]);
            at_infinity = at_infinity.add(product[power], inputs[2 * power + 1]);
        }
        (points[0], points[M + 1]) = (at_zero.total(), at_infinity.total());
        for pair in 0..M / 2 {
            let (mut even, mut odd) = (Sum::new(s), Sum::new(s));
            for power in (0..M / 2).rev() {
                even = even.add(quotients[pair][power], inputs[2 * power + 2]);
                odd = odd.add(quotients[pair][power], inputs[2 * power + 1]);
            }
            evaluate_pair(&mut points, pair, even, powers[pair][1], odd.total());
        }
        points
    }

    #[inline(always)]
    fn apply_strided<S: Simd, const M: usize>(s: S, inputs: Line<S>) -> Line<S> {
        let mut even_inputs = inputs;
        for index in 0..M + 1 {
            even_inputs[index] = inputs[2 * index];
        }
        let mut points = Self::apply_dense::<S, M>(s, even_inputs);
        for index in 0..M {
            points[M + 1 + index] = inputs[2 * index + 1];
        }
        points
    }
}

impl Transform for InputAdjoint {
    const DOMAIN: Domain = Domain::Inputs;
    const EVALUATES: bool = false;

    #[inline(always)]
    fn apply_dense<S: Simd, const M: usize>(s: S, points: Line<S>) -> Line<S> {
        let (Points { powers, product, quotients, .. }, mut inputs) = (&const { Points::new(M) }, points);
        (inputs[0], inputs[M + 1]) = (Sum::new(s).add(product[0], points[0]).total(), points[M + 1]);
        for power in 0..M / 2 {
            let mut even = Sum::new(s).add(product[power + 1], points[0]);
            let mut odd = Sum::new(s).add(product[power], points[M + 1]);
            for pair in 0..M / 2 {
                even = even.add(quotients[pair][power], combine_pair(s, &points, pair, 0));
                odd = odd.add(quotients[pair][power] * powers[pair][1], combine_pair(s, &points, pair, 1));
            }
            (inputs[2 * power + 1], inputs[2 * power + 2]) = (odd.total(), even.total());
        }
        inputs
    }

    #[inline(always)]
    fn apply_strided<S: Simd, const M: usize>(s: S, points: Line<S>) -> Line<S> {
        let (even_inputs, mut inputs) = (Self::apply_dense::<S, M>(s, select_even_points::<S, M>(s, points)), points);
        for index in 0..M {
            (inputs[2 * index], inputs[2 * index + 1]) = (even_inputs[index], points[M + 1 + index]);
        }
        inputs[2 * M] = even_inputs[M];
        inputs
    }
}

impl Transform for OutputTransform {
    const DOMAIN: Domain = Domain::Outputs;
    const EVALUATES: bool = false;

    #[inline(always)]
    fn apply_dense<S: Simd, const M: usize>(s: S, points: Line<S>) -> Line<S> {
        let (Points { powers, .. }, mut outputs) = (&const { Points::new(M) }, points);
        for power in 0..M {
            let mut sum = Sum::new(s);
            if power == 0 || power == M - 1 {
                sum = sum.add(1.0, points[if power == 0 { 0 } else { M + 1 }]);
            }
            for pair in 0..M / 2 {
                sum = sum.add(powers[pair][power], combine_pair(s, &points, pair, power));
            }
            outputs[power] = sum.total();
        }
        outputs
    }

    #[inline(always)]
    fn apply_strided<S: Simd, const M: usize>(s: S, points: Line<S>) -> Line<S> {
        let mut outputs = Self::apply_dense::<S, M>(s, select_even_points::<S, M>(s, points));
        for index in 0..M {
            outputs[index] = s.add(outputs[index], points[M + 1 + index]);
        }
        outputs
    }
}

impl Transform for OutputAdjoint {
    const DOMAIN: Domain = Domain::Outputs;
    const EVALUATES: bool = true;

    #[inline(always)]
    fn apply_dense<S: Simd, const M: usize>(s: S, outputs: Line<S>) -> Line<S> {
        let (Points { powers, .. }, mut points) = (&const { Points::new(M) }, outputs);
        points[M + 1] = outputs[M - 1];
        for pair in 0..M / 2 {
            let (mut even, mut odd) = (Sum::new(s), Sum::new(s));
            for power in 0..M / 2 {
                even = even.add(powers[pair][2 * power], outputs[2 * power]);
                odd = odd.add(powers[pair][2 * power], outputs[2 * power + 1]);
            }
            evaluate_pair(&mut points, pair, even, powers[pair][1], odd.total());
        }
        points
    }

    #[inline(always)]
    fn apply_strided<S: Simd, const M: usize>(s: S, outputs: Line<S>) -> Line<S> {
        let mut points = Self::apply_dense::<S, M>(s, outputs);
        points[M + 1..][..M].copy_from_slice(&outputs[..M]);
        points
    }
}

impl Transform for WeightTransform {
    const DOMAIN: Domain = Domain::Taps;
    const EVALUATES: bool = true;

    #[inline(always)]
    fn apply_dense<S: Simd, const M: usize>(s: S, taps: Line<S>) -> Line<S> {
        let (Points { powers, product, weights, .. }, mut points) = (&const { Points::new(M) }, taps);
        (points[0], points[M + 1]) = (Sum::new(s).add(product[0].recip(), taps[0]).total(), taps[2]);
        for pair in 0..M / 2 {
            let even = Sum::new(s).add(weights[pair], taps[0]).add(weights[pair] * powers[pair][2], taps[2]);
            evaluate_pair(&mut points, pair, even, weights[pair] * powers[pair][1], taps[1]);
        }
        points
    }

    #[inline(always)]
    fn apply_strided<S: Simd, const M: usize>(s: S, taps: Line<S>) -> Line<S> {
        let mut outer_taps = taps;
        (outer_taps[1], outer_taps[2]) = (taps[2], s.zero());
        let mut points = Self::apply_dense::<S, M>(s, outer_taps);
        points[M + 1..][..M].fill(taps[1]);
        points
    }
}

impl Transform for WeightAdjoint {
    const DOMAIN: Domain = Domain::Taps;
    const EVALUATES: bool = false;

    #[inline(always)]
    fn apply_dense<S: Simd, const M: usize>(s: S, points: Line<S>) -> Line<S> {
        let (Points { powers, product, weights, .. }, mut taps) = (&const { Points::new(M) }, points);
        let mut sums =
            [Sum::new(s).add(product[0].recip(), points[0]), Sum::new(s), Sum::new(s).add(1.0, points[M + 1])];
        for tap in 0..3 {
            for pair in 0..M / 2 {
                sums[tap] = sums[tap].add(weights[pair] * powers[pair][tap], combine_pair(s, &points, pair, tap));
            }
            taps[tap] = sums[tap].total();
        }
        taps
    }

    #[inline(always)]
    fn apply_strided<S: Simd, const M: usize>(s: S, points: Line<S>) -> Line<S> {
        let mut taps = Self::apply_dense::<S, M>(s, select_even_points::<S, M>(s, points));
        (taps[1], taps[2]) = (points[M + 1], taps[1]);
        for index in 1..M {
            taps[1] = s.add(taps[1], points[M + 1 + index]);
        }
        taps
    }
}
