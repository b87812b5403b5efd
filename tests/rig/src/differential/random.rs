//! Makes a seeded stack of awkward layers. The names come from a small set, so that entries meet often.

use std::fmt::Write;

use super::Stacked;
use crate::{Archive, Header, noise};

const FOLDERS: [&str; 3] = ["a", "b", "c"];
const LINKS: [&str; 2] = ["l", "m"];
const FILES: [&str; 4] = ["f", "g", "h", "i"];
const TARGETS: [&str; 9] = ["a", "b/c", "/a", "/c/b", "../b", "..", "/", "m", "a/../c"];
const CAPABILITY: &[u8] = b"\x01\0\0\x02\0\x20\0\0\0\0\0\0\0\0\0\0\0\0\0\0";

type Xattr = (&'static str, &'static [u8]);

const XATTRS: [Xattr; 4] =
    [("user.a", b"1"), ("user.a", b"2"), ("user.b", b"\0\xff"), ("security.capability", CAPABILITY)];
const ODD_XATTRS: [Xattr; 6] = [
    ("user.c", b""),
    ("trusted.overlay.opaque", b"y"),
    ("trusted.overlay.redirect", b"/b"),
    ("user.overlay.opaque", b"y"),
    ("com.apple.provenance", b"1"),
    ("security.other", b"1"),
];

struct Dice(blake3::OutputReader);

impl Dice {
    fn below(&mut self, bound: usize) -> usize {
        let mut bytes = [0; 4];
        self.0.fill(&mut bytes);
        u32::from_le_bytes(bytes) as usize % bound
    }

    fn one_in(&mut self, times: usize) -> bool {
        self.below(times) == 0
    }

    fn pick<T: Clone>(&mut self, items: &[T]) -> T {
        items[self.below(items.len())].clone()
    }

    /// Mostly a name that is usual for the kind of entry, and sometimes one of another kind.
    fn name(&mut self, usual: &[&'static str]) -> &'static str {
        if self.one_in(16) { self.pick(&[&FOLDERS[..], &LINKS, &FILES].concat()) } else { self.pick(usual) }
    }

    fn folder(&mut self, earlier: &[Written]) -> String {
        let links = Vec::from_iter(earlier.iter().filter(|entry| entry.flag == b'2'));
        let mut path = match links.is_empty() || !self.one_in(3) {
            true => self.pick(&["", "", "", "./", "/", "../", "c/../"]).to_owned(),
            false => self.pick(&links).name.clone() + "/",
        };
        (0..self.below(3)).for_each(|_| path += &format!("{}/", self.pick(&FOLDERS)));
        path
    }
}

#[derive(Clone, Debug)]
struct Written {
    name: String,
    flag: u8,
    link: String,
    mode: u32,
    owner: (u32, u32),
    time: i64,
    device: (u32, u32),
    size: usize,
    xattrs: Vec<Xattr>,
}

fn entry(dice: &mut Dice, earlier: &[Written]) -> Written {
    let mut entry = Written {
        name: dice.folder(earlier),
        flag: b'0',
        link: String::new(),
        mode: dice.pick(&[0o644, 0o755, 0o755, 0o700, 0o1777, 0o2775, 0o4755, 0o100644, 0]),
        owner: dice.pick(&[(0, 0), (0, 0), (1000, 1000), (0, 50), (7, 0)]),
        time: if dice.one_in(50) { dice.pick(&[-7, 1 << 34]) } else { dice.pick(&[0, 1_000_000_000, 1_500_000_000]) },
        device: (0, 0),
        size: 0,
        xattrs: Vec::new(),
    };
    while dice.one_in(5) {
        entry.xattrs.push(if dice.one_in(4) { dice.pick(&ODD_XATTRS) } else { dice.pick(&XATTRS) });
    }
    let linkable = Vec::from_iter(earlier.iter().filter(|entry| entry.flag != b'5' && !entry.name.contains(".wh.")));
    match dice.below(20) {
        0..=5 => (entry.flag, entry.name) = (b'5', entry.name + dice.name(&FOLDERS) + dice.pick(&["/", "/", ""])),
        6..=8 => {
            (entry.flag, entry.name) = (b'2', entry.name + dice.name(&LINKS));
            (entry.link, entry.mode) = (dice.pick(&TARGETS).into(), dice.pick(&[0o777, 0o777, 0o755]));
        }
        9 | 10 if !linkable.is_empty() => {
            let (target, name) = (dice.pick(&linkable), entry.name.clone() + dice.name(&["j", "k", "f"]));
            let like = if dice.one_in(8) { entry } else { target.clone() };
            entry = Written { name, flag: b'1', link: target.name.clone(), size: 0, ..like };
        }
        11 => {
            let hidden = if dice.one_in(4) { dice.pick(&FOLDERS) } else { dice.pick(&FILES) };
            (entry.flag, entry.name) = (dice.pick(b"000005"), format!("{}.wh.{hidden}", entry.name));
        }
        12 => entry.name += ".wh..wh..opq",
        13 => {
            (entry.flag, entry.name) = (dice.pick(b"3346"), entry.name + dice.name(&FILES));
            entry.device = dice.pick(&[(0, 0), (1, 3), (300, 70_000)]);
        }
        14 if dice.one_in(2) => (entry.flag, entry.name) = (b'5', dice.pick(&["./", "/", "."]).into()),
        _ => (entry.size, entry.name) = (dice.pick(&[0, 1, 200, 512]), entry.name + dice.name(&FILES)),
    }
    entry
}

/// Returns the stack, and a listing of its entries for the report of a difference.
pub fn stack(seed: u64) -> (Vec<Stacked>, String) {
    let mut dice = Dice(blake3::Hasher::new().update(&seed.to_le_bytes()).finalize_xof());
    let (mut stack, mut listing) = (Vec::new(), String::new());
    for layer in 0..2 + dice.below(3) {
        let (mut entries, mut archive, is_large) = (Vec::new(), Archive::default(), !dice.one_in(5));
        writeln!(listing, "Layer {layer}, large: {is_large}").expect("a string takes any write");
        for _ in 0..2 + dice.below(9) {
            let own = entry(&mut dice, &entries);
            let header = Header::new(&own.name, own.flag).link(&own.link).mode(own.mode).time(own.time);
            let header = header.owner(own.owner.0, own.owner.1).device(own.device.0, own.device.1);
            archive = if own.xattrs.is_empty() { archive } else { archive.xattrs(&own.xattrs) };
            archive = archive.add(header, noise(dice.below(1000) as u64 + 1_000_000, own.size));
            writeln!(listing, "  {own:?}").expect("a string takes any write");
            entries.push(own);
        }
        stack.push(Stacked { archive, is_large });
    }
    (stack, listing)
}
