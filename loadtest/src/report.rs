use std::fmt;

#[derive(Clone, Copy)]
pub enum Target {
    AtLeast(f64),
    AtMost(f64),
    /// Shown for what it explains.
    None,
}

#[derive(Default)]
pub struct Report {
    rows: Vec<[String; 6]>,
    charts: Vec<String>,
}

impl Report {
    pub fn add(&mut self, measure: &str, ours: String, peer: String, ratio: f64, target: Target) {
        let (target, met) = match target {
            Target::AtLeast(least) => (format!("≥ {least}×"), Some(ratio >= least)),
            Target::AtMost(most) => (format!("≤ {most}×"), Some(ratio <= most)),
            Target::None => (String::new(), None),
        };
        let verdict = met.map_or("", |met| if met { "met" } else { "**missed**" });
        let row = [measure.into(), ours, peer, format!("{ratio:.2}×"), target, verdict.into()];
        eprintln!("{}", row.join(" | "));
        self.rows.push(row);
    }

    /// Bars of the seconds until the pull ended, and until the workload did.
    pub fn chart(&mut self, title: &str, bars: &[(&str, f64, f64)]) {
        const WIDTH: f64 = 60.0;
        let scale = WIDTH / bars.iter().map(|(.., total)| *total).fold(0.0, f64::max);
        let bar = |&(name, pull, total): &(&str, f64, f64)| {
            let [pulling, running] =
                [("█", pull), ("░", total - pull)].map(|(cell, time)| cell.repeat((time * scale).round() as usize));
            format!("{name:<23} {pulling}{running} {pull:.1} + {:.1}\n", total - pull)
        };
        self.charts
            .push(format!("{title}, in seconds: █ pull, ░ workload\n{}", String::from_iter(bars.iter().map(bar))));
    }
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "\n| Measure | soci-proxy | Peer | Ratio | Target | |\n|---|---|---|---|---|---|")?;
        self.rows.iter().try_for_each(|row| writeln!(f, "| {} |", row.join(" | ")))?;
        self.charts.iter().try_for_each(|chart| write!(f, "\n{chart}"))
    }
}
