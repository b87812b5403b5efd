//! Property tests for the tar parser, on valid and damaged archives that arrive in pieces of any size.

use proptest::{collection::vec, prelude::*, test_runner::RngSeed};

use super::*;

/// Parses the archive in pieces, cycling through `sizes` for the size of each piece.
fn parse(mut archive: &[u8], sizes: &[usize]) -> Result<(Vec<Entry>, u64), Unindexable> {
    let (mut parser, mut entries) = (Parser::default(), Vec::new());
    for &size in sizes.iter().cycle() {
        let Some(mut piece) = archive.split_off(..size.min(archive.len())).filter(|piece| !piece.is_empty()) else {
            break;
        };
        while let Some(entry) = parser.next(&mut piece)? {
            entries.push(entry);
        }
    }
    Ok((entries, parser.finish()?))
}

#[derive(Clone, Debug)]
struct File {
    name: String,
    content: Vec<u8>,
    uid: u32,
    xattr: Option<Vec<u8>>,
}

fn files() -> impl Strategy<Value = Vec<File>> {
    let file = ("[a-z]{1,90}(/[a-zé]{1,90}){0,3}", vec(any::<u8>(), 0..1500), any::<u32>(), any::<Option<Vec<u8>>>());
    vec(file.prop_map(|(name, content, uid, xattr)| File { name, content, uid, xattr }), 0..6)
}

fn write(files: &[File]) -> Vec<u8> {
    let mut archive = ::tar::Builder::new(Vec::new());
    for file in files {
        archive.append_pax_extensions(file.xattr.iter().map(|value| ("SCHILY.xattr.user.x", &value[..]))).unwrap();
        let mut header = ::tar::Header::new_gnu();
        header.set_size(file.content.len() as u64);
        header.set_uid(file.uid.into());
        archive.append_data(&mut header, &file.name, &file.content[..]).unwrap();
    }
    archive.into_inner().unwrap()
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

    #[test]
    fn entries_are_those_written_however_the_input_is_cut(files in files(), sizes in vec(1..2000_usize, 1..8)) {
        let archive = write(&files);
        let (entries, size) = parse(&archive, &sizes).unwrap();
        prop_assert_eq!((entries.len(), size), (files.len(), archive.len() as u64));
        for (entry, file) in entries.iter().zip(&files) {
            prop_assert_eq!((&entry.name[..], entry.uid), (file.name.as_bytes(), file.uid));
            prop_assert_eq!(&archive[entry.offset as usize..][..entry.size as usize], &file.content[..]);
            prop_assert_eq!(entry.pax.values().next(), file.xattr.as_ref());
        }
    }

    #[test]
    fn damage_gives_one_outcome_however_the_input_is_cut(
        files in files(),
        changes in vec(any::<(prop::sample::Index, u8)>(), 0..4),
        end in any::<prop::sample::Index>(),
        sizes in vec(1..2000_usize, 1..8),
    ) {
        let mut archive = write(&files);
        changes.iter().for_each(|(at, byte)| *at.get_mut(&mut archive) = *byte);
        archive.truncate(end.index(2 * archive.len()));
        let whole = parse(&archive, &[usize::MAX]);
        prop_assert_eq!(&parse(&archive, &sizes), &whole);
        for entry in whole.iter().flat_map(|(entries, _)| entries) {
            prop_assert!(entry.offset + entry.size <= archive.len() as u64);
        }
    }
}
