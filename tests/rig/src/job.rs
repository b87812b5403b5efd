//! A long job that keeps reading new files of its image, and checks every byte.

use crate::{Layer, archive, digest, noise};

/// What the job has printed.
pub struct Job {
    /// The seconds that each read has taken.
    pub reads: Vec<f64>,
}

impl Job {
    pub const FILE_SIZE: usize = 80 << 10;

    /// A layer of files that are named by their digests. It goes on top of a base with Python.
    pub fn layer(seed: u64, files: u64) -> Layer {
        let contents = (0..files).map(|nth| noise(seed << 32 | nth, Self::FILE_SIZE));
        let files = Vec::from_iter(contents.map(|bytes| (format!("data/{}", &digest(&bytes)[7..]), bytes)));
        Layer::gzip(&archive(&Vec::from_iter(files.iter().map(|(name, bytes)| (&**name, &bytes[..])))))
    }

    /// `pause` is the seconds between two reads.
    pub fn command(pause: &str) -> [&str; 4] {
        ["python3", "-c", include_str!("job.py"), pause]
    }

    /// Panics if the job has met an error or a wrong byte.
    #[track_caller]
    pub fn from_log(log: &str) -> Self {
        let whole = log.rsplit_once('\n').map_or("", |(whole, _)| whole);
        Self {
            reads: whole
                .lines()
                .map(|line| line.parse().unwrap_or_else(|_| panic!("a job has failed:\n{}", crate::process::tail(log))))
                .collect(),
        }
    }

    /// The longest read, of those from the one numbered `from` on.
    pub fn longest(&self, from: usize) -> f64 {
        self.reads[from..].iter().copied().fold(0.0, f64::max)
    }
}
