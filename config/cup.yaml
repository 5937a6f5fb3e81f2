# The simulated arm at the turntable, with the inputs of the paper's Dynamic Cup rig: a wrist
# camera, relative poses and the gripper's width. docs/robot-file.md explains every key.
version: 1

streams:
  camera:
    type: image
    topic: camera/image_raw
    size: [96, 96]
    count: 3
    spacing_s: 0.2
  pose:
    type: pose
    topic: current_pose
    count: 3
    spacing_s: 0.2  # the camera's spacing, since the camera moves with the arm
  gripper:
    type: joints
    topic: joint_states
    names: [finger_left]
    scale: 2  # converts one finger's position to the width
  wrench:
    type: wrench
    topic: wrench
    observe: false  # for the force limit only

arms:
  arm:
    action: pose
    relative: true
    state: pose
    force: [wrench]
    controller:
      preset: pose_topic
      topic: target_pose
      frame: world
      rate_hz: 100
      actuation_lag_s: 0.08
    gripper:
      state: gripper
      topic: target_gripper
      width_m: [0, 0.108]
    # Faster than a first run on hardware should be: the saucer moves at up to 0.24 m/s.
    limits:
      workspace_m: {x: [-0.2, 0.2], y: [-0.2, 0.2], z: [0.034, 0.3]}
      speed_m_per_s: 0.6
      acceleration_m_per_s2: 4
      distance_m: 0.12
      force_n: 80
