//! Constants that every backend's optimiser shares.

/// Keeps rescaling a tensor of zeros finite.
pub const LENGTH_EPSILON: f32 = 1e-7;
/// Muon's quintic, lowest power first (Keller Jordan).
pub const NEWTON_SCHULZ: [f32; 3] = [3.4445, -4.775, 2.0315];
