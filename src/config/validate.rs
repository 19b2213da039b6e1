//! The values that settings may take.

use super::*;
use crate::models::{MAX_SIZE, Violation, require};

const MIN_STORED_SIZE: usize = 4;
/// The rejection sampler of the Beta distribution needs about `4^alpha` draws.
const MAX_MIX_ALPHA: f64 = 8.0;

impl<S: Stage> Config<S> {
    pub fn validate(&self) -> Result<(), Violation> {
        let Self { data, train, optimizer, schedule, augment, .. } = self;
        self.architecture().validate(data.size)?;
        require((0.5..=1.0).contains(&data.crop_fraction), "data.crop_fraction", "must be from 0.5 to 1")?;
        let stored_size_in_range = data.stored_size == 0 || (MIN_STORED_SIZE..=MAX_SIZE).contains(&data.stored_size);
        require(
            stored_size_in_range,
            "data.stored_size",
            format!("must be 0, or from {MIN_STORED_SIZE} to {MAX_SIZE}"),
        )?;
        require(
            augment.crop_area > 0.0 && augment.crop_area <= 1.0,
            "augment.crop_area",
            "must be above 0 and at most 1",
        )?;
        require(!data.source.is_empty(), "data.source", "must name a data set or a path")?;
        require(data.fraction > 0.0 && data.fraction <= 1.0, "data.fraction", "must be above 0 and at most 1")?;
        require(
            S::get_value(&train.epochs).is_none_or(|epochs| epochs > 0.0 && epochs <= 1e6),
            "train.epochs",
            "must be above 0 and at most 1,000,000",
        )?;
        require(S::get_value(&train.batch_size) != Some(0), "train.batch_size", "must be at least 1")?;
        let scales_in_range = !train.scales.is_empty() && train.scales.iter().all(|&scale| scale > 0.0 && scale <= 1.0);
        require(scales_in_range, "train.scales", "must list one or more numbers above 0 and at most 1")?;
        require(
            (1..=20).contains(&optimizer.newton_schulz_steps),
            "optimizer.newton_schulz_steps",
            "must be from 1 to 20",
        )?;
        require(
            schedule.revisions.is_sorted_by(|a, b| a[0] < b[0])
                && schedule
                    .revisions
                    .iter()
                    .all(|&[until, length]| 0.0 < until && until < length.min(1.0) && length < 1e9),
            "schedule.revisions",
            "must be as --time wrote it, or []",
        )?;
        let hard_fraction = S::get_value(&train.hard_fraction).unwrap_or(1.0);
        require(0.0 < hard_fraction && hard_fraction <= 1.0, "train.hard_fraction", "must be above 0 and at most 1")?;
        let milestones_in_range = schedule.milestones.iter().all(|&milestone| 0.0 < milestone && milestone < 1.0);
        require(milestones_in_range, "schedule.milestones", "must list fractions of the run, above 0 and below 1")?;
        let betas_in_range = optimizer.adamw_betas.iter().all(|beta| (0.0..1.0).contains(beta));
        require(betas_in_range, "optimizer.adamw_betas", "must each be at least 0 and below 1")?;
        let epsilon_in_range = (1e-30..=1.0).contains(&optimizer.adamw_epsilon);
        require(epsilon_in_range, "optimizer.adamw_epsilon", "must be from 1e-30 to 1")?;
        for (key, alpha) in [("augment.mixup", augment.mixup), ("augment.cutmix", augment.cutmix)] {
            require((0.0..=MAX_MIX_ALPHA).contains(&alpha), key, format!("must be from 0 to {MAX_MIX_ALPHA}"))?;
        }
        for (key, pixels) in [("augment.shift", augment.shift), ("augment.cutout", augment.cutout)] {
            require(pixels < data.size, key, format!("must be less than data.size, which is {}", data.size))?;
        }
        for (key, value) in [
            ("optimizer.muon_lr", S::get_value(&optimizer.muon_lr).unwrap_or(0.0)),
            ("optimizer.filter_lr", optimizer.filter_lr),
            ("optimizer.bias_lr", S::get_value(&optimizer.bias_lr).unwrap_or(0.0)),
            ("optimizer.head_lr", S::get_value(&optimizer.head_lr).unwrap_or(0.0)),
            ("optimizer.lr", optimizer.lr),
            ("optimizer.l2_penalty", optimizer.l2_penalty),
            ("optimizer.adamw_lr", optimizer.adamw_lr),
            ("optimizer.adamw_weight_decay", optimizer.adamw_weight_decay),
            ("optimizer.head_lr_ratio", optimizer.head_lr_ratio),
            ("optimizer.weight_decay", optimizer.weight_decay),
            ("augment.brightness", augment.brightness),
        ] {
            require(value.is_finite() && value >= 0.0, key, "must be a finite number, 0 or more")?;
        }
        for (key, value) in [
            ("train.label_smoothing", train.label_smoothing),
            ("optimizer.muon_momentum", optimizer.muon_momentum),
            ("optimizer.momentum", optimizer.momentum),
            ("schedule.warmup", schedule.warmup),
            ("augment.contrast", augment.contrast),
        ] {
            require((0.0..1.0).contains(&value), key, "must be at least 0 and below 1")?;
        }
        for (key, value) in [
            ("train.class_balance", train.class_balance),
            ("train.norm_momentum", train.norm_momentum),
            ("train.hard_start", train.hard_start),
            ("train.tta_threshold", train.tta_threshold),
            ("optimizer.stem_bias_share", optimizer.stem_bias_share),
            ("schedule.gamma", schedule.gamma),
            ("schedule.floor", schedule.floor),
            ("schedule.average", schedule.average),
        ] {
            require((0.0..=1.0).contains(&value), key, "must be from 0 to 1")?;
        }
        Ok(())
    }
}
