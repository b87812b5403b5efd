//! Notes the reads that are waiting for their bytes, so that the next agent can answer them on any kernel.

use std::{
    fs::{self, File},
    io::{self, Read},
    os::unix::fs::FileExt,
    path::Path,
};

use parking_lot::Mutex;

use super::wire::{PendingRead, put};

/// A slot holds five numbers. Agents of different releases hand over to each other, so its layout must not change.
const SLOT: usize = 40;

pub struct ReadJournal {
    file: File,
    /// The number of slots, and those of them that are free.
    slots: Mutex<(u64, Vec<u64>)>,
}

impl ReadJournal {
    /// Also returns the reads that the last agent has left, with their slots.
    pub fn open(path: &Path) -> io::Result<(Self, Vec<(u64, PendingRead)>)> {
        path.parent().map(fs::create_dir_all).transpose()?;
        let (mut file, mut bytes) =
            (File::options().read(true).write(true).create(true).truncate(false).open(path)?, Vec::new());
        file.read_to_end(&mut bytes)?;
        let slots = (0..).zip(bytes.as_chunks::<SLOT>().0).map(|(slot, fields)| {
            let [unique, file, offset, size, thread] =
                std::array::from_fn(|nth| u64::from_ne_bytes(fields.as_chunks().0[nth]));
            (slot, PendingRead { unique, file: file as u32, offset, size: size as u32, thread: thread as u32 })
        });
        let (left, free): (Vec<_>, Vec<_>) = slots.partition(|(_, read)| read.unique != 0);
        let slots = ((bytes.len() / SLOT) as u64, free.into_iter().map(|(slot, _)| slot).collect());
        Ok((Self { file, slots: slots.into() }, left))
    }

    pub fn note(&self, read: &PendingRead) -> u64 {
        let (mut fields, (count, free)) = (Vec::new(), &mut *self.slots.lock());
        let slot = free.pop().unwrap_or(*count);
        *count = (slot + 1).max(*count);
        put(&mut fields, &[read.unique, read.file.into(), read.offset, read.size.into(), read.thread.into()], &[]);
        let _ = self.file.write_all_at(&fields, slot * SLOT as u64);
        slot
    }

    pub fn clear(&self, slot: u64) {
        let _ = self.file.write_all_at(&[0; 8], slot * SLOT as u64);
        self.slots.lock().1.push(slot);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_next_agent_finds_the_reads_that_were_not_answered() {
        let (folder, read) =
            (rig::scratch(), |unique| PendingRead { unique, file: 3, offset: 1 << 40, size: 9, thread: 7 });
        let open = || ReadJournal::open(&folder.path().join("journal")).unwrap();
        let first = open().0;
        first.clear([2, 4, 6].map(|unique| first.note(&read(unique)))[1]);
        assert_eq!([8, 10].map(|unique| first.note(&read(unique))), [1, 3]);
        first.clear(0);
        let left = Vec::from_iter(open().1.iter().map(|(slot, read)| (*slot, read.unique, read.offset)));
        assert_eq!(left, [(1, 8, 1 << 40), (2, 6, 1 << 40), (3, 10, 1 << 40)]);
    }
}
