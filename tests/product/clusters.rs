//! RabbitMQ and Redis as clusters.

use crate::faults::{CAP, busy, ends_well, short_leased, wait_for_all_ready};
use crate::harness::{BROKER, Site, ask};
use crate::servers::{Server, free_port, until};

#[test]
fn the_loss_of_a_rabbitmq_node_repeats_nothing() {
    let first = Server::rabbitmq("");
    let (second, mut third) = (first.joined_by_another(), first.joined_by_another());
    assert_eq!(first.control(&["eval", "length(nodes())."]).trim(), "2");
    let mut site = short_leased(Site::on(Server::redis(&[]), &first));
    site.orchestrator();
    site.env.push(("FANFOLD_AMQP_URL", format!("{},{}", third.url(), second.url())));
    (0..2).for_each(|_| site.worker(""));
    let run = busy(&mut site);
    third.kill();
    ends_well(&site, run, 0);
}

/// A node, and the port of its bus.
fn node() -> (Server, String) {
    let bus = free_port().to_string();
    let options = ["--cluster-enabled", "yes", "--cluster-node-timeout", "1000", "--repl-diskless-sync-delay", "0"];
    (Server::redis(&[&options[..], &["--cluster-port", &bus]].concat()), bus)
}

fn id(node: &Server) -> String {
    ask(node, &["CLUSTER", "MYID"])
}

/// Three primaries, of which the first has nearly every slot, and a replica of the second.
fn redis_cluster() -> [Server; 4] {
    let nodes = [(); 4].map(|()| node());
    for ((node, _), [first, last]) in nodes.iter().zip([["2", "16383"], ["0", "0"], ["1", "1"]]) {
        ask::<()>(node, &["CLUSTER", "ADDSLOTSRANGE", first, last]);
    }
    for (node, bus) in &nodes[1..] {
        ask::<()>(&nodes[0].0, &["CLUSTER", "MEET", "127.0.0.1", &node.port.to_string(), bus]);
    }
    let nodes = nodes.map(|(node, _)| node);
    let all_show =
        |command: &[&str], words: &str| nodes.iter().all(|node| ask::<String>(node, command).contains(words));
    until("the cluster is whole", || all_show(&["CLUSTER", "INFO"], "cluster_state:ok").then_some(()));
    ask::<()>(&nodes[3], &["CLUSTER", "REPLICATE", &id(&nodes[1])]);
    until("every node knows the replica", || all_show(&["CLUSTER", "NODES"], "slave").then_some(()));
    until("the replica has caught up", || ask::<String>(&nodes[1], &["INFO"]).contains("state=online").then_some(()));
    nodes
}

#[test]
fn redis_cluster_is_followed_through_a_slot_migration_and_a_failover() {
    let [source, mut target, _third, replica] = redis_cluster();
    let mut site = short_leased(Site::local());
    site.namespace = "shard".into();
    // The one address that the fleet is given is of a node that does not have its slot, and that is lost.
    site.env.extend([("FANFOLD_REDIS_URL", target.url()), ("FANFOLD_AMQP_URL", BROKER.url())]);
    let slot = ask::<u16>(&source, &["CLUSTER", "KEYSLOT", &site.key("")]).to_string();
    site.redis = Some(source);
    let run = busy(&mut site);

    let source = id(site.redis.as_ref().unwrap());
    ask::<()>(&target, &["CLUSTER", "SETSLOT", &slot, "IMPORTING", &source]);
    site.redis::<()>(&["CLUSTER", "SETSLOT", &slot, "MIGRATING", &id(&target)]);
    let move_a_key = |site: &Site| {
        let key = site.redis::<Vec<String>>(&["CLUSTER", "GETKEYSINSLOT", &slot, "1"]).pop()?;
        site.redis::<()>(&["MIGRATE", "127.0.0.1", &target.port.to_string(), &key, "0", "5000"]);
        Some(())
    };
    (0..5).for_each(|_| move_a_key(&site).unwrap());
    site.orchestrators[0].wait_for_ready(false);
    while move_a_key(&site).is_some() {}
    ask::<()>(&target, &["CLUSTER", "SETSLOT", &slot, "NODE", &id(&target)]);
    site.redis::<()>(&["CLUSTER", "SETSLOT", &slot, "NODE", &id(&target)]);
    ends_well(&site, run, CAP);

    let run = busy(&mut site);
    let replicated = site.witness.count();
    let offset = |node: &Server| ask::<redis::InfoDict>(node, &["INFO"]).get::<u64>("master_repl_offset").unwrap();
    let written = offset(&target);
    until("the replica has the run", || (offset(&replica) >= written).then_some(()));
    target.kill();
    let lost = site.witness.count() - replicated;
    wait_for_all_ready(&mut site, false);
    ends_well(&site, run, lost + 3 * CAP);
    site.with_env("FANFOLD_REDIS_URL", format!("{},{}", target.url(), replica.url()), |site| site.cli("doctor"))
        .expect(0, &[]);
}
