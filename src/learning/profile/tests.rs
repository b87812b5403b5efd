//! Tests the rules by which reads become hot spans.

use super::*;

const SPANS: usize = 200;
const HOUR: u64 = 3_600_000;
const A: [usize; 5] = [90, 12, 13, 150, 40];
const B: [usize; 4] = [90, 170, 60, 20];

struct Layer(Profile, Layout);

impl Layer {
    fn new() -> Self {
        let mut layout = Layout::default();
        (0..=SPANS as u64).for_each(|span| layout.push(10 + span * 1000, span << 22));
        Self(Profile::default(), layout)
    }

    /// `nodes` read these spans, `gap` milliseconds apart.
    fn read(&mut self, nodes: u32, from: u64, gap: u64, spans: impl IntoIterator<Item = usize>) {
        for (nth, span) in (0..).zip(spans) {
            self.0.read(span, Reads::at(Timestamp(from + nth * gap), nodes), &self.1);
        }
    }

    /// A mount, the prefetch, and what the workload needs beyond it.
    fn start(&mut self, nodes: u32, at: u64, workload: impl IntoIterator<Item = usize>) {
        let given = self.0.spans(&self.1);
        self.0.mounted(Timestamp(at), &self.1);
        self.read(nodes, at, 5, given.clone());
        self.read(nodes, at + 1000, 20, workload.into_iter().filter(|span| !given.contains(span)));
    }

    fn learnt(&mut self, at: u64) -> Vec<usize> {
        self.0.conclude(Timestamp(at), &self.1);
        self.0.spans(&self.1)
    }
}

#[test]
fn a_start_is_learnt_in_its_order_once_it_falls_quiet() {
    let mut layer = Layer::new();
    layer.start(1, 0, A);
    assert!(layer.0.conclude(Timestamp(2000), &layer.1) && layer.0.hot.is_empty());
    assert_eq!(layer.learnt(6000), A);
    layer.start(1, 10_000, A);
    assert_eq!((layer.learnt(20_000), layer.0.generation, layer.0.starts()), (A.into(), 1, 2));
}

#[test]
fn background_fetches_and_late_reads_teach_nothing() {
    let mut layer = Layer::new();
    layer.read(1, 0, 1, [7, 70]);
    layer.start(1, HOUR, A);
    layer.read(1, HOUR + 31_000, 100, (0..50).filter(|span| !A.contains(span)));
    // This is the background fetch of another node, which is further on.
    layer.read(1, HOUR + 30_000, 500, (50..100).filter(|span| !A.contains(span)));
    layer.read(1, HOUR + 130_000, 1, [110, 120]);
    assert_eq!(layer.learnt(HOUR + 140_000), A);
}

#[test]
fn a_slow_read_in_order_counts_while_the_background_fetch_rests() {
    let mut layer = Layer::new();
    layer.start(1, 0, []);
    layer.read(1, 2000, 150, 0..60);
    assert_eq!(layer.learnt(20_000), Vec::from_iter(0..60));
}

#[test]
fn a_crowd_counts_only_while_its_background_fetch_rests() {
    let mut layer = Layer::new();
    layer.start(500, 0, A);
    layer.read(400, 35_000, 1, 100..140);
    assert_eq!(layer.learnt(60_000), A);
}

#[test]
fn a_second_workload_is_added_once_it_has_a_quarter_of_the_starts() {
    let mut layer = Layer::new();
    layer.start(30, 0, A);
    assert_eq!(layer.learnt(10_000), A);
    layer.start(2, HOUR, B);
    assert_eq!(layer.learnt(HOUR + 10_000), A);
    layer.start(9, 2 * HOUR, B);
    assert_eq!(layer.learnt(2 * HOUR + 10_000), [&A[..], &B[1..]].concat());
}

#[test]
fn reading_everything_is_believed_only_of_most_starts() {
    let mut layer = Layer::new();
    layer.start(1, 0, 0..SPANS);
    assert!(layer.learnt(60_000).is_empty());
    let mut habit = Layer(layer.0.clone(), layer.1.clone());
    layer.start(1, 70_000, A);
    assert_eq!(BTreeSet::from_iter(layer.learnt(80_000)), A.into());
    habit.start(1, HOUR, 0..SPANS);
    assert_eq!(habit.learnt(HOUR + 60_000).len(), SPANS);
}

#[test]
fn weights_that_are_read_slowly_are_learnt_whole_when_the_second_start_has_ended() {
    let mut layer = Layer::new();
    layer.start(1, 0, []);
    layer.read(1, 1000, 100, 0..SPANS);
    layer.read(1, 60_000, 100, 0..20);
    assert!(layer.learnt(62_000).is_empty());
    layer.read(1, 62_000, 100, 20..SPANS);
    assert_eq!((layer.learnt(85_000).len(), layer.0.generation), (SPANS, 1));
}

#[test]
fn generations_settle() {
    let mut layer = Layer::new();
    for nth in 0..10 {
        layer.start(1 << nth, nth * HOUR, [0, 2, 4].map(|span| 10 * nth as usize + span));
        layer.learnt(nth * HOUR + 10_000);
    }
    assert_eq!((layer.0.generation, layer.0.hot.len(), layer.0.is_settled()), (4, 12, true));
}

#[test]
fn a_profile_holds_for_other_spans() {
    let (mut coarse, profile) = (Layout::default(), Profile::given(vec![25..35, 5..6, 30..31, 90..99, 7..7]));
    (0..=4).for_each(|span| coarse.push(span, span * 10));
    assert_eq!(profile.spans(&coarse), [2, 3, 0]);
}

#[test]
fn a_probe_narrows_the_spans_that_it_touches_and_is_given_only_so_often() {
    const PIECE: u64 = 1 << 19;
    let (mut layer, mut fine) = (Layer::new(), Layout::default());
    (0..=8 * SPANS as u64).for_each(|piece| fine.push(10 + piece * 125, piece * PIECE));
    let build = |layer: &mut Layer| {
        let cuts = layer.0.cuts_due(&layer.1, 8 * PIECE).unwrap();
        layer.0.take_shape(Some(Recut { ztoc: crate::oci::Digest::of(b""), size: 0, cuts }));
    };
    layer.start(1, 0, 10..20);
    layer.learnt(10_000);
    build(&mut layer);
    let mut unanswered = layer.0.clone();
    let mut give = |at| {
        unanswered.probe_due(at).is_some() && {
            unanswered.probe_given(at, &fine);
            true
        }
    };
    assert_eq!((0..100).filter(|minute| give(Timestamp(minute * 60_000))).count(), 5);

    layer.0.probe_given(Timestamp(HOUR), &fine);
    let reads = Reads::at(Timestamp(HOUR + 1000), 1);
    let ranges = [82, 87, 300].map(|piece| fine.compressed(piece));
    assert!(!layer.0.probe_read(ranges.iter().map(|range| (range, &reads)), Timestamp(HOUR + 9000), &fine));
    build(&mut layer);
    assert_eq!(layer.0.hot[..3], [82 * PIECE..83 * PIECE, 87 * PIECE..88 * PIECE, layer.1.uncompressed(11)]);
    assert!(layer.0.hot.len() == 11 && layer.0.cuts_due(&layer.1, 8 * PIECE).is_none());
}
