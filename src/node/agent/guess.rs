//! Guesses which spans a start will need that no pack has foreseen, by what it is reading, and fetches them on idle cores.
//!
//! - Small files lie beside the rest of their package, of which a start reads much.
//! - A library that has been loaded is read all over, and mostly near where it has just been read.
//! - `ldconfig`, which NVIDIA's hook runs, reads the header and the dynamic section of one library after another.

use std::{
    collections::{HashMap, HashSet},
    ops::Range,
    sync::{Arc, LazyLock},
};

use tokio::sync::Semaphore;

use super::{layer::Layer, spans::SpanStore};
use crate::{base::tasks::start_job, soci::FileTree};

pub static CORES: LazyLock<usize> = LazyLock::new(|| std::thread::available_parallelism().map_or(2, usize::from));
static GUESSES: LazyLock<Semaphore> = LazyLock::new(|| Semaphore::new(CORES.min(16)));

/// A span is crowded if this many files begin in it.
const CROWDED: usize = 16;
/// A file is in use, and not just being looked at, once this many of its spans have been read.
const IN_USE: u32 = 3;
/// A sweep is under way when this many libraries in a row have been looked at. A smaller one lies in its neighbour's span.
const SWEEP: u32 = 2;
const SMALLEST_SWEPT: u64 = 1 << 20;
const ELF_HEADERS: u64 = 4096;

/// What is known of a layer's files, for guesses.
struct FileSurvey {
    /// For each span, how many files begin in it.
    crowds: Vec<usize>,
    /// The shared libraries, in the order of the archive.
    libraries: Vec<Range<u64>>,
}

#[derive(Default)]
pub struct Guesser {
    survey: Option<FileSurvey>,
    read_spans: HashSet<usize>,
    spans_read_of: HashMap<u32, u32>,
    /// How many libraries in a row have been looked at, and those that have been fetched ahead.
    sweep: u32,
    swept: HashSet<usize>,
}

impl FileSurvey {
    fn of(tree: &FileTree, spans: &SpanStore) -> Self {
        let (mut crowds, mut libraries) = (vec![0; spans.map.spans().len()], Vec::new());
        for (number, file) in (0..).zip(tree.files()) {
            spans.map.spans_of(&file.data()).inspect(|own| crowds[own.start] += 1);
            let is_library = || tree.path(number).rsplit(|&byte| byte == b'/').next().is_some_and(is_named_as_library);
            libraries.extend((file.size >= SMALLEST_SWEPT && is_library()).then(|| file.data()));
        }
        libraries.sort_unstable_by_key(|data| data.start);
        Self { crowds, libraries }
    }
}

fn is_named_as_library(name: &[u8]) -> bool {
    name.starts_with(b"lib") && name.windows(3).any(|part| part == b".so")
}

impl Guesser {
    /// Hears that a container reads the byte at `offset` in the archive, of a file with this `data`.
    pub fn note(&mut self, layer: &Layer, file: u32, data: &Range<u64>, offset: u64) -> Option<()> {
        let spans = layer.spans().filter(|_| layer.is_unfinished())?;
        let (tree, span) = (layer.loaded_tree()?, spans.map.spans_of(&(offset..offset + 1))?.start);
        let FileSurvey { crowds, libraries } = self.survey.get_or_insert_with(|| FileSurvey::of(tree, &spans));
        if let (true, Ok(nth)) = (offset == data.start, libraries.binary_search_by_key(&offset, |own| own.start)) {
            self.sweep += 1;
            let next = (nth + 1..libraries.len()).take(if self.sweep >= SWEEP { (2 * *CORES).min(32) } else { 0 });
            next.filter(|&next| self.swept.insert(next))
                .for_each(|next| look_at(spans.clone(), libraries[next].clone()));
        }
        self.read_spans.insert(span).then_some(())?;
        let count = self.spans_read_of.entry(file).or_default();
        *count += 1;
        if *count > IN_USE {
            self.sweep = 0;
        }
        let reach = (*CORES / 2).clamp(1, 3);
        let near = (1..=reach).flat_map(|step| [Some(span + step), span.checked_sub(step)]).flatten();
        for (near, bytes) in near.filter_map(|near| Some((near, spans.map.spans().get(near)?.uncompressed.clone()))) {
            let is_of_the_file = bytes.start < data.end && data.start < bytes.end;
            if (*count >= IN_USE && is_of_the_file) || crowds[span].min(crowds[near]) >= CROWDED {
                let spans = spans.clone();
                start_job("a guess", async move { (GUESSES.acquire().await, spans.fetch_ahead(bytes).await).1 });
            }
        }
        Some(())
    }
}

/// Fetches the spans with a library's header and its dynamic section.
fn look_at(spans: Arc<SpanStore>, data: Range<u64>) {
    start_job("a guess", async move {
        let (_turn, headers) = (GUESSES.acquire().await, data.start..data.start + ELF_HEADERS);
        spans.fetch_ahead(headers.clone()).await;
        let at =
            data.start.checked_add(dynamic_section(&spans.read_at_once(&headers)?)?).filter(|&at| at < data.end)?;
        spans.fetch_ahead(at..at + 1).await;
        Some(())
    });
}

/// Reads the offset of the dynamic section from the beginning of a little-endian ELF file of 64 bits.
fn dynamic_section(elf: &[u8]) -> Option<u64> {
    const DYNAMIC: [u8; 4] = [2, 0, 0, 0];
    let wide = |bytes: &[u8], at: usize| Some(u64::from_le_bytes(*bytes.get(at..)?.first_chunk()?));
    let (table, count) =
        (wide(elf, 32)?.try_into().ok()?, *elf.get(56).filter(|_| elf.starts_with(b"\x7fELF\x02\x01"))?);
    wide(elf.get(table..)?.chunks_exact(56).take(count.into()).find(|header| header.starts_with(&DYNAMIC))?, 8)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_dynamic_section_of_a_real_program_is_found() {
        let program = std::fs::read("/bin/sh").unwrap();
        let at = dynamic_section(&program[..ELF_HEADERS as usize]).unwrap() as usize;
        // Its first entry names a library that it needs.
        assert_eq!((program[at], dynamic_section(&program[1..]), dynamic_section(&program[..70])), (1, None, None));
    }
}
