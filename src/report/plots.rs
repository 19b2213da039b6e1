//! Charts as inline SVG. They contain no user text; the template adds titles and legends.

use crate::infer::Bin;
use anyhow::Result;
use minijinja::Value;
use plotters::prelude::*;

const SIZE: (u32, u32) = (420, 270);
/// As `.train` and `.held-out` in the style sheet.
const TRAIN: RGBColor = RGBColor(0x2b, 0x6c, 0xb0);
const HELD_OUT: RGBColor = RGBColor(0xd9, 0x6b, 0x0b);
const GRID: RGBColor = RGBColor(0xe6, 0xe8, 0xec);
const AXIS: RGBColor = RGBColor(0x66, 0x6e, 0x7a);
/// Longer curves are averaged down to about this many points.
const MAX_POINTS: usize = 300;

pub type Points = Vec<(f64, f64)>;
type TickFormatter = fn(&f64) -> String;

/// It spans 0 to `max`.
#[derive(Clone, Copy)]
struct Axis {
    max: f64,
    format_tick: TickFormatter,
}

struct Line<'a> {
    points: &'a Points,
    colour: RGBColor,
}

pub fn format_number(value: &f64) -> String {
    ((value * 1e6).round() / 1e6).to_string()
}

pub fn format_percentage(fraction: &f64) -> String {
    format!("{:.0}%", fraction * 100.0)
}

/// A value at each step, and at the end of each epoch on held-out images.
pub fn plot_curves(
    epochs: f64,
    train: &Points,
    held_out: &Points,
    y_max: Option<f64>,
    format_tick: TickFormatter,
) -> Result<Value> {
    let mean = |points: &[(f64, f64)]| {
        points
            .iter()
            .fold((0.0, 0.0), |(x, y), point| (x + point.0 / points.len() as f64, y + point.1 / points.len() as f64))
    };
    let [train, held_out] = &[train, held_out]
        .map(|points| Points::from_iter(points.chunks(points.len().div_ceil(MAX_POINTS).max(1)).map(mean)));
    let max_value = train.iter().chain(held_out).map(|point| point.1).fold(1e-6, f64::max);
    let x_axis = Axis { max: epochs, format_tick: format_number };
    let y_axis = Axis { max: y_max.unwrap_or(max_value * 1.05), format_tick };
    draw_chart("epoch", x_axis, y_axis, Line { points: train, colour: TRAIN }, held_out)
}

/// Accuracy against confidence, beside the diagonal of a calibrated model.
pub fn plot_reliability(bins: &[Bin]) -> Result<Value> {
    // A bin of a few images is mostly noise.
    let min_image_count = (bins.iter().map(|bin| bin.image_count).sum::<usize>() / 500).max(1);
    let points = bins
        .iter()
        .filter(|bin| bin.image_count >= min_image_count)
        .map(|bin| (bin.confidence, bin.accuracy))
        .collect();
    let axis = Axis { max: 1.0, format_tick: format_percentage };
    draw_chart("confidence", axis, axis, Line { points: &vec![(0.0, 0.0), (1.0, 1.0)], colour: AXIS }, &points)
}

fn draw_chart(x_name: &str, x_axis: Axis, y_axis: Axis, line: Line, marked: &Points) -> Result<Value> {
    let mut svg = String::new();
    {
        let area = SVGBackend::with_string(&mut svg, SIZE).into_drawing_area();
        let mut chart = ChartBuilder::on(&area)
            .margin(8)
            .margin_right(22)
            .x_label_area_size(40)
            .y_label_area_size(48)
            .build_cartesian_2d(0.0..x_axis.max, 0.0..y_axis.max)?;
        let font = ("sans-serif", 16).into_font().color(&AXIS);
        let mut mesh = chart.configure_mesh();
        mesh.x_desc(x_name)
            .x_labels(7)
            .y_labels(6)
            .x_label_formatter(&x_axis.format_tick)
            .y_label_formatter(&y_axis.format_tick)
            .label_style(font);
        mesh.max_light_lines(0).bold_line_style(GRID).axis_style(AXIS).draw()?;
        chart.draw_series(LineSeries::new(line.points.iter().copied(), line.colour.stroke_width(2)))?;
        chart.draw_series(
            LineSeries::new(marked.iter().copied(), HELD_OUT.filled().stroke_width(2))
                .point_size(if marked.len() < 40 { 3 } else { 0 }),
        )?;
    }
    Ok(Value::from_safe_string(svg))
}
