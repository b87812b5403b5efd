//! Awkward layers, mounted lazily and pulled in full on real nodes. `loadtest files` runs many more random stacks.

use rig::{Differential, Network, Origin, known_stacks};

use crate::BINARY;

fn differential(network: &Network) -> Differential<'_> {
    Differential::start(network, Origin::at(&format!("{}:5002", Network::HOST)), BINARY.as_ref())
}

#[test]
fn each_known_difference_is_corrected_or_its_layer_is_pulled_whole() {
    let network = Network::enter();
    let mut differential = differential(&network);
    let wrong = known_stacks().into_iter().filter_map(|(name, stack, right)| match differential.compare(&stack) {
        Ok(found) => (found != right).then(|| format!("{name}: {found:?}, and not {right:?}")),
        Err(differences) => Some(format!("{name}: {differences}")),
    });
    let wrong = Vec::from_iter(wrong);
    assert!(wrong.is_empty(), "{}", wrong.join("\n"));
}

#[test]
fn random_stacks_give_the_files_of_a_full_pull() {
    let network = Network::enter();
    let tally = differential(&network).run(0..std::env::var("STACKS").map_or(40, |n| n.parse().unwrap()));
    eprintln!(
        "{:?}",
        (
            tally.stacks,
            tally.refused,
            tally.large_layers,
            tally.lazy_layers,
            tally.corrected_layers,
            tally.differences.len()
        )
    );
    assert!(tally.differences.is_empty(), "{}", tally.differences.join("\n"));
    assert!(tally.refused < 20 && tally.lazy_layers > 20 && tally.corrected_layers > 20, "{tally:?}");
}
