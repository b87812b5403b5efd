//! Shows the progress of a repack.

use std::collections::HashMap;

use bytesize::ByteSize;
use indicatif::{MultiProgress, ProgressBar, ProgressFinish, ProgressStyle};
use parking_lot::Mutex;

use crate::ops::PassProgress;

/// Shows a bar for each pass over a layer, or a line where there is no terminal.
#[derive(Default)]
pub struct PassDisplay {
    all: MultiProgress,
    bars: Mutex<HashMap<String, ProgressBar>>,
}

impl PassDisplay {
    pub fn say(&self, step: String) {
        self.all.suspend(|| eprintln!("{step}"));
    }

    pub fn show(&self, PassProgress { title, done, size }: PassProgress<'_>) {
        let mut bars = self.bars.lock();
        if done == 0 {
            let style = ProgressStyle::with_template("{prefix} {bar:20} {bytes} of {total_bytes}, {eta} left");
            let bar = ProgressBar::new(size).with_style(style.expect("a valid template")).with_prefix(title.to_owned());
            bars.insert(title.into(), self.all.add(bar.with_finish(ProgressFinish::AndClear)));
            self.all.is_hidden().then(|| eprintln!("{title}: {}", ByteSize(size)));
        }
        bars.get(title).inspect(|bar| bar.set_position(done));
        bars.retain(|own, _| own != title || done < size);
    }
}
