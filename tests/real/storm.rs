//! The short fault runs. `SEED=N` runs another.

use rig::Storm;

fn seed() -> u64 {
    std::env::var("SEED").map_or(1, |seed| seed.parse().unwrap())
}

#[test]
fn no_fault_gives_a_wrong_answer_or_loses_an_index() {
    let survived = Storm { binary: crate::BINARY.as_ref(), seed: seed(), faults: 100, mob: 100 }.run();
    assert!(survived.checked > 200 && survived.failed > 0, "{} right, {} failed", survived.checked, survived.failed);
}

#[test]
fn jobs_meet_no_error_while_agents_replicas_and_nodes_are_killed() {
    let endured = rig::Upheaval::start(crate::BINARY.as_ref(), "4s").run(seed(), 24);
    assert!(
        endured.reads > 500 && endured.while_lazy > 6,
        "{} reads, {} faults while lazy",
        endured.reads,
        endured.while_lazy
    );
}
