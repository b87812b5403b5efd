//! The short fault run. `SEED=N` runs another.

use rig::Storm;

#[test]
fn no_fault_gives_a_wrong_answer_or_loses_an_index() {
    let seed = std::env::var("SEED").map_or(1, |seed| seed.parse().unwrap());
    let survived = Storm { binary: crate::BINARY.as_ref(), seed, faults: 100, mob: 100 }.run();
    assert!(survived.checked > 200 && survived.failed > 0, "{} right, {} failed", survived.checked, survived.failed);
}
