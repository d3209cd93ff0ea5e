//! Draws time against size.

use std::path::Path;

use plotters::prelude::*;

/// One contender's name, and its microseconds at each number of bytes.
pub type Line = (String, Vec<(f64, f64)>);

const COLOURS: [RGBColor; 6] = [
    RGBColor(0, 114, 178),
    RGBColor(0, 158, 115),
    RGBColor(213, 94, 0),
    RGBColor(230, 159, 0),
    RGBColor(204, 121, 167),
    RGBColor(90, 90, 90),
];

pub fn draw(path: &Path, title: &str, lines: &[Line]) -> anyhow::Result<()> {
    let span = |pick: fn(&(f64, f64)) -> f64| {
        let values = || lines.iter().flat_map(|(_, points)| points).map(pick);
        (values().fold(f64::MAX, f64::min) / 1.3..values().fold(0.0, f64::max) * 1.3).log_scale()
    };
    let area = SVGBackend::new(path, (760, 440)).into_drawing_area();
    area.fill(&WHITE)?;
    let mut chart = ChartBuilder::on(&area);
    chart.caption(title, ("sans-serif", 20)).margin(16).x_label_area_size(44).y_label_area_size(60);
    let mut chart = chart.build_cartesian_2d(span(|point| point.0), span(|point| point.1))?;
    let plain = |value: &f64| format!("{}", *value as f32);
    let mut mesh = chart.configure_mesh();
    mesh.x_desc("bytes").y_desc("µs").x_label_formatter(&plain).y_label_formatter(&plain).max_light_lines(0).draw()?;
    for ((name, points), colour) in lines.iter().zip(COLOURS.into_iter().cycle()) {
        let style = colour.stroke_width(2);
        let line = chart.draw_series(LineSeries::new(points.iter().copied(), style))?;
        line.label(name).legend(move |(x, y)| PathElement::new([(x, y), (x + 20, y)], style));
    }
    chart.configure_series_labels().position(SeriesLabelPosition::UpperLeft).background_style(WHITE).draw()?;
    Ok(area.present()?)
}
