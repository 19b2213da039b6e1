//! Reads the file that `data.indices` names.

use crate::error::usage;
use anyhow::Result;
use std::collections::BTreeSet;

pub fn read_indices(path: &str, image_count: usize) -> Result<BTreeSet<usize>> {
    let text = crate::files::read_text(path.as_ref()).map_err(|error| usage!("data.indices: {error:#}"))?;
    let mut indices = BTreeSet::new();
    for (number, line) in
        (1..).zip(text.lines().map(str::trim)).filter(|(_, line)| !line.is_empty() && !line.starts_with('#'))
    {
        // As a float, because that is how NumPy's `savetxt` writes integers.
        let index =
            line.parse::<f64>().ok().filter(|index| index.fract() == 0.0 && (0.0..image_count as f64).contains(index));
        let Some(index) = index else {
            let excerpt: String = line.chars().take(40).collect();
            return Err(usage!(
                "{path}, line {number}: `{excerpt}` is not an image index. data.indices needs one whole number from 0 to {} a line, with no header",
                image_count - 1
            ));
        };
        if !indices.insert(index as usize) {
            return Err(usage!(
                "{path}, line {number}: index {index} is listed twice. data.indices takes each image once"
            ));
        }
    }
    Ok(indices)
}
