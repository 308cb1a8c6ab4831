# A team's rules for a plan. This prints each objection, and exits 1 if there is any:
#
#   muster plan clusters --format json |
#     opa eval --stdin-input --data plan.rego --fail-defined --format raw 'data.muster.deny[_]'
package muster

most_hourly_cost := 50

regions := {"local", "us-east-1", "us-west-2", "us-central1"}

# A failed plan has no changes to object to, and must not pass for that.
deny contains "The input is not a plan." if not input.resource_changes

deny contains message if {
	some cluster in changed_clusters
	cluster.hourly_cost.after == null
	message := sprintf("%s has no known price.", [cluster.name])
}

deny contains message if {
	some cluster in changed_clusters
	cluster.hourly_cost.after > most_hourly_cost
	message := sprintf("%s would cost more than $%d an hour.", [cluster.name, most_hourly_cost])
}

# A new cluster may launch in any of its locations, so each one counts.
deny contains message if {
	some cluster in changed_clusters
	cluster.num_nodes > 0
	some place in cluster.places
	not place.region in regions
	message := sprintf("%s may be created in %s.", [cluster.name, place.region])
}

deny contains message if {
	some change in input.resource_changes
	"opens_to_world" in change.risks
	message := sprintf("%s opens a port to the world.", [change.address])
}

deny contains message if {
	some change in input.resource_changes
	startswith(change.cluster, "prod-")
	"loses_disk" in change.risks
	message := sprintf("%s would lose its data.", [change.address])
}

changed_clusters contains cluster if {
	some cluster in input.clusters
	some change in input.resource_changes
	change.cluster == cluster.name
}
