//! The comparison's tables, in Markdown.

use std::collections::BTreeSet;
use std::fmt::{self, Display, Formatter};

use crate::rows::Row;

/// One contender's median microseconds for each row. They are infinite where it was not run.
pub struct Column {
    pub name: String,
    pub times: Vec<f64>,
}

pub struct Report<'a> {
    pub rows: &'a [Row],
    pub ours: &'a [Column],
    /// Empty, or one for each of `ours`.
    pub baselines: &'a [Column],
    /// Not empty.
    pub mpis: &'a [Column],
}

impl Report<'_> {
    fn find_best_mpi(&self, row_index: usize) -> &Column {
        let best = self.mpis.iter().min_by(|left, right| left.times[row_index].total_cmp(&right.times[row_index]));
        best.expect("the comparison has at least one MPI")
    }

    fn write_rows(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let columns = || self.ours.iter().chain(self.baselines);
        let names: String = columns().map(|column| format!(" {}, µs | Ratio |", column.name)).collect();
        writeln!(f, "| Case | Bytes | Ranks | Best MPI | µs |{names}")?;
        writeln!(f, "|---|--:|--:|---|--:|{}", "--:|--:|".repeat(columns().count()))?;
        for (index, Row { case, bytes, ranks }) in self.rows.iter().enumerate() {
            let mpi = self.find_best_mpi(index);
            write!(f, "| {case} | {bytes} | {ranks} | {} | {} |", mpi.name, format_time(mpi.times[index]))?;
            for time in columns().map(|column| column.times[index]) {
                write!(f, " {} | {:.2} |", format_time(time), mpi.times[index] / time)?;
            }
            writeln!(f)?;
        }
        Ok(())
    }

    /// Writes the geometric mean and the minimum of `reference`'s time over `column`'s, for the rows on `ranks` ranks.
    fn write_summary(&self, f: &mut Formatter<'_>, ranks: usize, column: &Column, reference: &Column) -> fmt::Result {
        let rows = self.rows.iter().enumerate().filter(|(_, row)| row.ranks == ranks);
        let ratios: Vec<_> = rows.map(|(index, row)| (reference.times[index] / column.times[index], row)).collect();
        let mean = (ratios.iter().map(|(ratio, _)| ratio.ln()).sum::<f64>() / ratios.len() as f64).exp();
        let Some((worst, row)) = ratios.iter().min_by(|left, right| left.0.total_cmp(&right.0)) else { return Ok(()) };
        let (name, reference_name) = (&column.name, &reference.name);
        writeln!(f, "| {ranks} | {name} | {reference_name} | {mean:.2} | {worst:.2} | {}, {} B |", row.case, row.bytes)
    }
}

impl Display for Report<'_> {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        self.write_rows(f)?;
        writeln!(f, "\n| Ranks | Contender | Reference | Geometric mean | Worst ratio | Worst row |")?;
        writeln!(f, "|--:|---|---|--:|--:|---|")?;
        let times = (0..self.rows.len()).map(|index| self.find_best_mpi(index).times[index]).collect();
        let best_mpi = Column { name: "best MPI".into(), times };
        for ranks in self.rows.iter().map(|row| row.ranks).collect::<BTreeSet<_>>() {
            for column in self.ours.iter().chain(self.baselines) {
                self.write_summary(f, ranks, column, &best_mpi)?;
            }
            for (column, baseline) in self.ours.iter().zip(self.baselines) {
                self.write_summary(f, ranks, column, baseline)?;
            }
        }
        Ok(())
    }
}

/// The lower median, or infinity if there are no samples.
pub fn find_median(mut samples: Vec<f64>) -> f64 {
    samples.sort_by(f64::total_cmp);
    samples.get(samples.len().saturating_sub(1) / 2).copied().unwrap_or(f64::INFINITY)
}

/// To three significant digits.
pub fn format_time(time: f64) -> String {
    format!("{time:.*}", (2.0 - time.log10().floor()).clamp(0.0, 6.0) as usize)
}

#[cfg(test)]
mod tests {
    use super::{Column, Report};

    #[test]
    fn the_summary_uses_the_best_mpi_of_each_row() {
        let make_column = |name: &str, times: [f64; 3]| Column { name: name.into(), times: times.into() };
        let report = Report {
            rows: &["a:8:2", "b:600:2", "a:8:6"].map(|row| row.parse().unwrap()),
            ours: &[make_column("threads", [1.0, 4.0, 5.0])],
            baselines: &[make_column("baseline threads", [9.0, 4.0, 10.0])],
            mpis: &[make_column("first", [8.0, 3.0, 15.0]), make_column("second", [9.0, 2.0, f64::INFINITY])],
        };
        let text = report.to_string();
        for expected in [
            "| b | 600 | 2 | second | 2.00 | 4.00 | 0.50 | 4.00 | 0.50 |",
            "| 2 | threads | best MPI | 2.00 | 0.50 | b, 600 B |",
            "| 2 | threads | baseline threads | 3.00 | 1.00 | b, 600 B |",
            "| 6 | threads | best MPI | 3.00 | 3.00 | a, 8 B |",
        ] {
            assert!(text.lines().any(|line| line == expected), "{expected} is not in\n{text}");
        }
    }
}
