//! Tests the rules by which a profile changes.

use super::*;
use crate::{soci::Cuts, starts::learning::files::tests::files};

const SPAN: u64 = 4 << 20;
const SPANS: u64 = 400;

fn layout(span: u64) -> Layout {
    let mut layout = Layout::default();
    (0..=SPANS * SPAN / span).for_each(|nth| layout.push(10 + nth * 100, nth * span));
    layout
}

fn spans(numbers: impl IntoIterator<Item = u64>) -> Vec<Range<u64>> {
    numbers.into_iter().map(|nth| nth * SPAN..(nth + 1) * SPAN).collect()
}

/// Plays the start with this number, from the address with the same number, which needs these bytes.
fn start(profile: &mut Profile, layout: &Layout, nth: u64, needs: &[Range<u64>]) {
    start_from(profile, layout, nth, nth, needs);
}

fn start_from(profile: &mut Profile, layout: &Layout, start: u64, address: u64, needs: &[Range<u64>]) {
    let (tried, given) = (profile.trial(layout), profile.spans(layout));
    let needed = Vec::from_iter(needs.iter().flat_map(|bytes| layout.spans_of(bytes)));
    let missed = needed.iter().filter(|span| !given.contains(span)).map(|&span| layout.uncompressed(span));
    let mut trial = Trial { start, address, is_narrowing: profile.is_narrowing(), ..Trial::default() };
    for span in tried {
        if needed.contains(&span) { &mut trial.read } else { &mut trial.unread }.push(layout.uncompressed(span));
    }
    let lesson = Lesson { start, address, read: missed.collect(), ..Lesson::default() };
    // Two replicas may both apply it.
    for _ in 0..2 {
        profile.count(start, Timestamp(start));
        profile.learn(&lesson, SPAN);
        profile.judge(&trial);
    }
}

fn cut(profile: &mut Profile, layout: &Layout) -> Cuts {
    let cuts = profile.cuts_due(layout, SPAN).unwrap();
    profile.take_shape(Some(Recut { ztoc: Digest::of(&crate::store::json(&cuts)), size: 0, cuts: cuts.clone() }));
    cuts
}

#[test]
fn one_start_is_enough_and_only_another_address_proves_it() {
    let (mut profile, layout, needs) = (Profile::default(), layout(SPAN), spans((0..100).map(|nth| nth * 37 % 400)));
    start(&mut profile, &layout, 1, &needs);
    assert_eq!((&profile.hot, profile.trial(&layout).len()), (&needs, 6));
    start_from(&mut profile, &layout, 2, 1, &needs);
    assert!(!profile.is_proven());
    start(&mut profile, &layout, 3, &needs);
    assert!(profile.is_proven() && profile.trial(&layout).is_empty());
    assert_eq!((profile.starts, profile.generation, &profile.hot), (3, 1, &needs));
}

#[test]
fn what_one_client_has_read_is_dropped_when_two_starts_do_without_it_but_what_is_proven_stays() {
    let (mut profile, layout, needs) = (Profile::default(), layout(SPAN), spans(0..20));
    start(&mut profile, &layout, 1, &spans(100..300));
    start(&mut profile, &layout, 2, &needs);
    assert_eq!(total(&profile.hot), 220 * SPAN);
    (3..6).for_each(|nth| start(&mut profile, &layout, nth, &needs));
    assert!(set_of(&profile.hot) == set_of(&needs) && profile.is_proven());
    (6..10).for_each(|nth| start(&mut profile, &layout, nth, &[]));
    assert_eq!(set_of(&profile.hot), set_of(&needs));
}

#[test]
fn a_large_addition_to_a_known_start_needs_a_second_start() {
    let (mut profile, layout) = (Profile::default(), layout(SPAN));
    (1..3).for_each(|nth| start(&mut profile, &layout, nth, &spans(0..20)));
    start(&mut profile, &layout, 3, &spans(0..300));
    assert_eq!(total(&profile.hot), 20 * SPAN);
    start(&mut profile, &layout, 4, &spans(0..200));
    assert_eq!(total(&profile.hot), 200 * SPAN);
}

#[test]
fn an_agents_pages_replace_the_spans_that_they_touch_call_for_one_cut_and_leave_with_their_reads() {
    let (mut profile, uniform) = (Profile::default(), layout(SPAN));
    start(&mut profile, &uniform, 1, &spans([9, 3, 5, 7, 50]));
    let (files, mount) = (files([("file", SPANS * SPAN - 512)]), |id| Mount { id, began: Timestamp(0), address: 1 });
    let runs = [3, 5, 7, 9].map(|nth| PageRun(nth * SPAN + 1000, 8000, 0));
    (0..2).for_each(|_| profile.take_report((&mount(2), &runs, true), &files, SPAN, Timestamp(2)));
    let narrowed = [9, 3, 5, 7].map(|nth| nth * SPAN + 1000..nth * SPAN + 9001);
    let header = Range { start: 0, end: 513 };
    assert_eq!(profile.hot, [&narrowed[..], &spans([50]), std::slice::from_ref(&header)].concat());
    assert!(!cut(&mut profile, &uniform).has_pieces() && profile.cuts_due(&uniform, SPAN).is_none());

    (3..5).for_each(|id| profile.take_report((&mount(id), &runs[..1], true), &files, SPAN, Timestamp(id)));
    assert_eq!(profile.hot, [narrowed[1].clone(), spans([50]).remove(0), header]);
}

#[test]
fn the_pages_of_a_released_profile_become_its_pack() {
    let record = r#"{"hot":[{"start":900,"end":999},{"start":0,"end":99}],"is_traced":true,"starts":3,
        "pages":[[10,20],[910,920]]}"#;
    let mut profile: Profile = serde_json::from_str(record).unwrap();
    profile.upgrade();
    assert_eq!(profile.read_pages(), [910..920, 10..20]);
}

#[test]
fn without_an_agent_four_starts_narrow_the_spans_and_a_shell_among_them_changes_nothing() {
    let (mut profile, uniform, pieces) = (Profile::default(), layout(SPAN), layout(SPAN / 8));
    let needs = Vec::from_iter((0..40).map(|nth| nth * 3 * SPAN + nth % 8 * SPAN / 8).map(|at| at..at + SPAN / 8));
    start(&mut profile, &uniform, 1, &needs);
    profile.narrow(SPAN);
    assert!(cut(&mut profile, &uniform).has_pieces());
    for nth in 2..7 {
        assert_eq!(profile.trial(&pieces).len(), 80);
        start(&mut profile, &pieces, nth, if nth == 3 { &[] } else { &needs });
    }
    assert!(profile.hot == needs && profile.is_proven() && !cut(&mut profile, &pieces).has_pieces());
}

#[test]
fn a_profile_holds_for_other_spans() {
    let (mut coarse, profile) =
        (Layout::default(), Profile::given(vec![25..35, 5..6, 30..31, 90..99, 7..7], Vec::new()));
    (0..=4).for_each(|span| coarse.push(span, span * 10));
    assert_eq!(profile.spans(&coarse), [2, 3, 0]);
}

#[test]
fn a_released_profile_keeps_its_prefetch_and_its_cuts_and_is_not_put_on_trial() {
    let cuts = r#"{"span_size":8388608,"runs":[{"start":0,"end":9}],"fine_size":2097152}"#;
    let recut = format!(r#"{{"ztoc":"{}","size":7,"cuts":{cuts}}}"#, Digest::of(b""));
    let episode = r#""episodes":1,"starts":0,"votes":{"0":2},"episode":{"began":5,"is_alone":true,"had_prefetch":false,"reads":{}}"#;
    for (shape, is_cut) in [
        (r#""uniform""#.into(), false),
        (format!(r#"{{"cut":{recut}}}"#), true),
        (format!(r#"{{"probing":[{recut},{{{episode}}}]}}"#), false),
    ] {
        let record =
            format!(r#"{{"hot":[{{"start":0,"end":{}}}],"generation":2,"shape":{shape},{episode}}}"#, 100 * SPAN);
        let mut profile: Profile = serde_json::from_str(&record).unwrap();
        profile.upgrade();
        assert_eq!(
            (profile.spans(&layout(SPAN)).len(), profile.trial(&layout(SPAN)).len(), profile.starts),
            (100, 0, 1)
        );
        // The hash of these bytes names the zTOC's verdict.
        assert_eq!(profile.cut().map(|cut| crate::store::json(&cut.cuts)), is_cut.then(|| cuts.into()));
    }
}
