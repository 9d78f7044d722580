"""The Dockerfile front end. It turns a Dockerfile and its context into a `build_plan.Plan`."""
