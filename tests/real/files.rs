//! Awkward layers, mounted lazily and pulled in full on real nodes. `loadtest files` runs many more random stacks.

use rig::{Differential, Network, Origin, known_stacks};

use crate::BINARY;

fn site() -> (Network, Origin) {
    (Network::enter(), Origin::at(&format!("{}:5002", Network::HOST)))
}

#[test]
fn each_known_difference_is_corrected_or_its_layer_is_pulled_whole() {
    let (network, origin) = site();
    let mut differential = Differential::start(&network, &origin, BINARY.as_ref());
    let wrong = known_stacks().into_iter().filter_map(|(name, stack, right)| match differential.compare(&stack) {
        Ok(found) => (found != right).then(|| format!("{name}: {found:?}, and not {right:?}")),
        Err(differences) => Some(format!("{name}: {differences}")),
    });
    let wrong = Vec::from_iter(wrong);
    assert!(wrong.is_empty(), "{}", wrong.join("\n"));
}

#[test]
fn random_stacks_give_the_files_of_a_full_pull() {
    let (network, origin) = site();
    let tally = Differential::start(&network, &origin, BINARY.as_ref()).run(0..80);
    assert!(tally.differences.is_empty(), "{}", tally.differences.join("\n"));
    assert!(tally.refused < 40 && tally.lazy_layers > 40 && tally.corrected_layers > 40, "{tally:?}");
}
