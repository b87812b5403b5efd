use std::fmt;

#[derive(Clone, Copy)]
pub enum Target {
    AtLeast(f64),
    AtMost(f64),
    /// Shown for what it explains.
    None,
}

#[derive(Default)]
pub struct Report(Vec<[String; 6]>);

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
        self.0.push(row);
    }
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "\n| Measure | soci-proxy | Peer | Ratio | Target | |\n|---|---|---|---|---|---|")?;
        self.0.iter().try_for_each(|row| writeln!(f, "| {} |", row.join(" | ")))
    }
}
