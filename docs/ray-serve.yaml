# One engine in each replica, behind one OpenAI-compatible address. docs/scaling.md explains it.
# Run it with `chairlift cluster docs/ray-serve.yaml`.
proxy_location: HeadOnly
http_options:
  host: 127.0.0.1
  port: 8000
applications:
  - name: chairlift
    import_path: chairlift.actors.cluster.app:build
    args:  # The keywords of `launch`. Add `keys: FILE` before changing the host above.
      model: HuggingFaceTB/SmolLM2-135M-Instruct
      threads: 1
    deployments:
      - name: engine
        num_replicas: 2
        ray_actor_options:
          num_cpus: 1
