//! The rules by which a record is changed.

use std::fs;

use super::*;
use crate::testing::Bench;

#[test]
fn an_update_replaces_a_damaged_record_and_never_one_that_it_cannot_parse() {
    Bench::with("", async |bench| {
        let (store, key, add) = (&bench.store, Key::Day(1), |count: &mut u64| *count += 1);
        store.put_json(&key, &["from another version"]).await.unwrap();
        let before = fs::read(store.folder.path(&key)).unwrap();
        assert!(matches!(store.update(&key, add).await, Err(Error::Unreadable)));
        assert_eq!(store.update_best_effort(&key, add).await, None);
        assert!(matches!(store.get_json_unless_damaged::<u64>(&key).await, Err(Error::Unreadable)));
        assert_eq!(fs::read(store.folder.path(&key)).unwrap(), before);

        fs::write(store.folder.path(&key), &before[..before.len() - 1]).unwrap();
        assert_eq!(store.update(&key, add).await.unwrap(), 1);
    });
}

#[test]
fn an_update_that_is_under_way_delays_only_those_of_its_own_record() {
    Bench::with("", async |bench| {
        let (store, key, add) = (&bench.store, Key::Day(0), |count: &mut u64| *count += 1);
        let mut stalled = Box::pin(store.update(&key, add));
        while futures_util::poll!(&mut stalled).is_ready() {
            store.delete(&key).await.unwrap();
            stalled = Box::pin(store.update(&key, add));
        }
        for day in 1..200 {
            assert_eq!(store.update(&Key::Day(day), add).await.unwrap(), 1);
        }
        let (second, first) = tokio::join!(store.update(&key, add), stalled);
        assert_eq!([first.unwrap(), second.unwrap()], [1, 2]);
    });
}
