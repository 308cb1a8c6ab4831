"""Adds up squares on the cluster's workers."""

import os

import ray


@ray.remote
def square(number):
    return number * number


ray.init(address=f"{os.environ['RAY_HEAD_IP']}:6379")
total = sum(ray.get([square.remote(number) for number in range(10)]))
print(f"{sum(node['Alive'] for node in ray.nodes())} nodes, and the sum is {total}")
